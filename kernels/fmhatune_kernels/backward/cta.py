"""A pass's parameters, and the work tiles and steps through which every warp role of a CTA goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from fmhatune_kernels.backward.q_tiles import QTiles
from fmhatune_kernels.backward.work import Band, Work
from fmhatune_kernels.device.branches import for_each
from fmhatune_kernels.device.mask import SeqlenInfo
from fmhatune_kernels.device.scaling import Scaling
from fmhatune_kernels.device.scheduler import TileScheduler
from fmhatune_kernels.device.sequences import Sequences
from fmhatune_kernels.device.tile_order import SchedulerParams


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


StepAction = Callable[[Step], None]


def resident_and_streamed(plan: Any, seqlens: SeqlenInfo) -> tuple[Sequences, Sequences]:
    return (seqlens.keys, seqlens.queries) if plan.over_keys else (seqlens.queries, seqlens.keys)


def make_scheduler(plan: Any, params: Params) -> TileScheduler:
    resident, _ = resident_and_streamed(plan, params.seqlens)
    return TileScheduler(params.scheduler, resident, plan.resident_rows, plan.balanced, plan.persistent, ctas=1)


@dataclass(frozen=True)
class BaseCta:
    """What all the warp roles of a CTA share. A subclass adds `tiles`, `pipeline` and `tail_barrier`."""

    plan: Any
    params: Params
    smem: cute.Pointer

    @property
    def q_tiles(self) -> QTiles:
        return QTiles(self.params.seqlens.queries, self.params.heads, self.plan.config.tile_m)

    def kv_head(self, head: Int32) -> Int32:
        return head // self.params.scheduler.by_group

    def _work(self, work_index: Int32) -> Work:
        plan, params, seqlens = self.plan, self.params, self.params.seqlens
        at, downwards = make_scheduler(plan, params).work_tile(work_index), None
        if plan.balanced:
            # A CTA goes from the far end towards the diagonal, and with its next work tile back again. A CTA that turns
            # early has a longer way back, so all are at the same two streamed tiles, which stay in the L2.
            last_start = (params.scheduler.tiles_per_head - 1) * plan.resident_rows
            inwards = (work_index & 1) == 0 if plan.persistent else at.row >= last_start - at.row
            downwards = inwards if plan.over_keys else ~inwards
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

    def for_each_work_tile(self, action: Callable[[Work, Int32, Int32], None]) -> tuple[Int32, Int32]:
        """Calls `action` with each work tile, the number of its first step, and how many before it had any step.

        Returns those two counts as they stand at the end.
        """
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
        return counts[0], counts[1]

    def for_each_step(self, work: Work, first_step: Int32, action: StepAction, first: StepAction | None = None) -> None:
        """Calls `action` with each step. Any `first` takes its place for the first step, which must then exist."""
        place = cute.make_rmem_tensor(2, Int32)  # the streamed tile, and the head's place in its group
        place[0], place[1] = work.first_tile, Int32(0)
        first_q_tile, end = self.q_tiles.first_number(work.at.batch, work.first_head), first_step + work.steps

        def take(number: Int32, action: StepAction = action) -> None:
            tile, member = place[0], place[1]
            q_tile = first_q_tile + member * self.q_tiles.per_head + tile
            action(Step(number, tile, work.first_head + member, q_tile, is_last=number == end - 1))
            wraps = Int32(member + 1 == work.heads)
            place[0], place[1] = tile + wraps * work.direction, (member + 1) * (1 - wraps)

        if first:
            take(first_step, first)
        for_each(first_step + 1 if first else first_step, end, take)

    def pointer(self, region: str, element: Any) -> cute.Pointer:
        return cute.recast_ptr(self.smem + self.plan.smem_offsets[region], dtype=element)
