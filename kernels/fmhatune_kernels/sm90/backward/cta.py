"""A pass's parameters, and a CTA's work tiles, shared memory and pipelines, laid out as the plan says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import AddressSpace, Float32, Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu.warpgroup import SmemLayoutAtomKind, make_smem_layout_atom

from fmhatune_kernels.backward.q_tiles import QTiles
from fmhatune_kernels.device.branches import for_each
from fmhatune_kernels.device.mask import SeqlenInfo
from fmhatune_kernels.device.pipeline import Pipeline
from fmhatune_kernels.device.scaling import Scaling
from fmhatune_kernels.device.scheduler import TileScheduler
from fmhatune_kernels.device.sequences import Sequences
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.device.tile_order import SchedulerParams
from fmhatune_kernels.sm90.backward.plan import DS_BUFFERS, Pass, Stages, swizzle_columns
from fmhatune_kernels.sm90.backward.work import Band, Work

# By the 16-bit columns of one swizzled row.
_SWIZZLES = {64: SmemLayoutAtomKind.K_SW128, 32: SmemLayoutAtomKind.K_SW64, 16: SmemLayoutAtomKind.K_SW32}


class Params(NamedTuple):
    """What the host passes to a pass. The first four are TMA tensors. What the pass does not use is None."""

    resident_score: Any
    resident_value: Any
    streamed_score: Any
    streamed_value: Any
    score_gradient: Any  # of the resident side: dK or dQ
    dv: Any
    dq_accum: Any
    lse_log2: cute.Tensor
    delta: cute.Tensor
    scale: Float32
    scaling: Scaling
    seqlens: SeqlenInfo
    heads: Int32  # of the queries
    group: Int32  # query heads for each KV head
    scheduler: SchedulerParams


class Step(NamedTuple):
    """One step: its number over the CTA's life, and its streamed tile and head. Over keys, that is a `q_tile`."""

    number: Int32
    tile: Int32
    head: Int32
    q_tile: Int32
    is_last: Any  # of its work tile


def ds_buffer(step_number: Int32) -> Int32:
    """Which buffer holds a step's dS, in a pass that adds to dQ."""
    return step_number & (DS_BUFFERS - 1)


def tile_layout(plan: Pass, region: str, *stages: int) -> cute.ComposedLayout:
    """The layout of a region of shared memory as (rows, columns[, stages]), with the widest swizzle that suits it."""
    rows = plan.streamed_rows if region.startswith("streamed") else plan.resident_rows
    columns = {"score": plan.hd, "value": plan.hd_v}.get(region.partition("_")[2], plan.streamed_rows)
    # Each consumer's channels of K, for its piece of dQ, must start at a whole row of the swizzle.
    divided = plan.dq_piece[1] if plan.adds_to_dq and region == "resident_score" else columns
    swizzle = _SWIZZLES[swizzle_columns(divided)]
    shape = (rows, columns, *stages)
    return cute.tile_to_shape(make_smem_layout_atom(swizzle, element_type(plan.spec)), shape, tuple(range(len(shape))))


def resident_and_streamed(plan: Pass, seqlens: SeqlenInfo) -> tuple[Sequences, Sequences]:
    return (seqlens.keys, seqlens.queries) if plan.over_keys else (seqlens.queries, seqlens.keys)


def is_balanced(plan: Pass) -> bool:
    """Whether the scheduler takes a head's work tiles to grow in length, as causal ones do outside a packed batch."""
    return plan.spec.causal and not plan.spec.varlen


def make_scheduler(plan: Pass, params: Params) -> TileScheduler:
    resident, _ = resident_and_streamed(plan, params.seqlens)
    return TileScheduler(params.scheduler, resident, plan.resident_rows, is_balanced(plan), plan.persistent, ctas=1)


@dataclass(frozen=True)
class Cta:
    """What all the warp roles of a CTA share."""

    plan: Pass
    params: Params
    smem: cute.Pointer

    @classmethod
    def create(cls, plan: Pass, params: Params) -> "Cta":
        # The shuffle keeps ptxas from making the address again at each use, from a slow special register.
        address = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()))
        return cls(plan, params, cute.make_ptr(Uint8, address, AddressSpace.smem, assumed_align=1024))

    @property
    def q_tiles(self) -> QTiles:
        return QTiles(self.params.seqlens.queries, self.params.heads, self.plan.config.tile_m)

    def kv_head(self, head: Int32) -> Int32:
        return head // self.params.scheduler.by_group

    def _work(self, work_index: Int32) -> Work:
        plan, params, seqlens = self.plan, self.params, self.params.seqlens
        at, downwards = make_scheduler(plan, params).work_tile(work_index), None
        if is_balanced(plan):
            # A long work tile starts at the far end from the diagonal, and a short one at the diagonal. CTAs that take
            # a long one and then a short one are then all at the same two streamed tiles, which stay in the L2.
            last_start = (params.scheduler.tiles_per_head - 1) * plan.resident_rows
            is_long = at.row >= last_start - at.row
            downwards = is_long if plan.over_keys else ~is_long
            if plan.over_keys:  # The longest are the first keys, and the scheduler takes them to be the last.
                at = at._replace(row=last_start - at.row)
        right = seqlens.window_right if plan.spec.window else 0 if plan.spec.causal else None
        lengths = seqlens.queries.length(at.batch), seqlens.keys.length(at.batch)
        band = Band.of(*lengths, seqlens.window_left, right, plan.over_keys)
        if not plan.over_keys:
            first_head, heads = self.kv_head(at.head), 1
        elif plan.config.heads == "one":
            first_head, heads = at.head, 1
        else:
            first_head, heads = at.head * params.group, params.group
        return Work.of(at, band, plan.resident_rows, plan.streamed_rows, first_head, heads, downwards)

    def for_each_work_tile(self, action: Callable[[Work, Int32, Int32], None]) -> None:
        """Calls `action` with each work tile, the number of its first step, and how many before it had any step."""
        counts = cute.make_rmem_tensor(2, Int32)
        counts.fill(0)

        def take(work_index: Int32) -> None:
            work = self._work(work_index)
            action(work, counts[0], counts[1])
            counts[0] += work.steps
            counts[1] += Int32(work.tiles > 0)

        if self.plan.persistent:
            for_each(Int32(0), make_scheduler(self.plan, self.params).work_count(), take)
        else:
            take(Int32(0))

    def for_each_step(self, work: Work, first_step: Int32, action: Callable[[Step], None]) -> None:
        place = cute.make_rmem_tensor(2, Int32)  # the streamed tile, and the head's place in its group
        place[0], place[1] = work.first_tile, Int32(0)
        first_q_tile, end = self.q_tiles.first_number(work.at.batch, work.first_head), first_step + work.steps

        def take(number: Int32) -> None:
            tile, member = place[0], place[1]
            q_tile = first_q_tile + member * self.q_tiles.per_head + tile
            action(Step(number, tile, work.first_head + member, q_tile, is_last=number == end - 1))
            wraps = Int32(member + 1 == work.heads)
            place[0], place[1] = tile + wraps * work.direction, (member + 1) * (1 - wraps)

        for_each(first_step, end, take)

    def pointer(self, region: str, element: Any) -> cute.Pointer:
        return cute.recast_ptr(self.smem + self.plan.smem_offsets[region], dtype=element)

    def tiles(self, region: str) -> cute.Tensor:
        """A region of 16-bit tiles, as (rows, columns, stages)."""
        plan = self.plan
        stages = {**plan.stages._asdict(), "p": 1, "ds": DS_BUFFERS if plan.adds_to_dq else 1}[region]
        layout = tile_layout(plan, region, stages)
        start = cute.recast_ptr(self.smem + plan.smem_offsets[region], layout.inner, element_type(plan.spec))
        return cute.make_tensor(start, layout.outer)

    def pipeline(self, region: str) -> Pipeline:
        index = Stages._fields.index(region)
        return Pipeline(self.pointer("barriers", Int64) + 2 * sum(self.plan.stages[:index]), self.plan.stages[index])

    def tail_barrier(self, producer_warp: int) -> cute.Pointer:
        return self.pointer("barriers", Int64) + 2 * sum(self.plan.stages) + producer_warp
