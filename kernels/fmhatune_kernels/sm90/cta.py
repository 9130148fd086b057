"""The kernel's parameters, and a CTA's shared memory and pipelines, laid out as the plan says."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, Int64, Uint8, Uint32, cute, select_
from cutlass.cute.nvgpu.warpgroup import SmemLayoutAtomKind, make_smem_layout_atom

from fmhatune_kernels.device.mask import Mask, SeqlenInfo
from fmhatune_kernels.device.pipeline import Pipeline
from fmhatune_kernels.device.ptx import divide
from fmhatune_kernels.device.scaling import Scaling
from fmhatune_kernels.device.scheduler import TileScheduler
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.device.tile_order import SchedulerParams, rotated_tile
from fmhatune_kernels.device.tma import TmaTensor
from fmhatune_kernels.sm90.plan import SHARE_BYTES, SHARE_SLOTS, Plan
from fmhatune_kernels.sm90.shares import ShareRing

# By the 16-bit columns of one swizzled row, the widest first.
_SWIZZLES = {64: SmemLayoutAtomKind.K_SW128, 32: SmemLayoutAtomKind.K_SW64, 16: SmemLayoutAtomKind.K_SW32}


class Params(NamedTuple):
    """What the host passes to the kernel."""

    q: TmaTensor
    k: TmaTensor
    v: TmaTensor
    o: TmaTensor
    o_gmem: cute.Tensor  # for stores straight from registers
    lse: cute.Tensor
    scaling: Scaling
    store_lse: Int32
    headroom: Any  # that of `Softmax`
    seqlens: SeqlenInfo
    overhang: Int32
    scheduler: SchedulerParams
    by_rounds_to_repeat: Any  # a divisor, if the plan rotates its tiles
    sinks: Any  # a tensor of one logit for each query head, or None


class _OneItemLater(Pipeline):
    """A pipeline whose items travel with the next item of another, which has the same barriers."""

    def stage(self, item: Int32) -> Int32:
        return super().stage(item + 1)

    def _phase(self, item: Int32) -> Uint32:
        return super()._phase(item + 1)


def smem_layout(plan: Plan, *shape: int, swizzle_divides: int | None = None) -> cute.ComposedLayout:
    """The layout of (rows, columns[, stages]) with contiguous columns.

    Its swizzle is the widest that divides the columns, or `swizzle_divides` if that is given.
    """
    swizzle = next(kind for columns, kind in _SWIZZLES.items() if (swizzle_divides or shape[1]) % columns == 0)
    atom = make_smem_layout_atom(swizzle, element_type(plan.spec))
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def q_or_o_layout(plan: Plan, columns: int, *stages: int) -> cute.ComposedLayout:
    """The layout of a consumer's Q or O, as (rows, columns[, stages]).

    Where O leaves through Q's buffer, both take the same swizzle. Each warp's rows of O then cover only its own rows
    of Q, so it may write them without waiting for the other warps' QK GEMM.
    """
    shared_width = math.gcd(plan.padded_hd, plan.padded_hd_v) if plan.config.o_path == "smem" else None
    return smem_layout(plan, plan.warpgroup_rows, columns, *stages, swizzle_divides=shared_width)


def make_scheduler(plan: Plan, params: Params) -> TileScheduler:
    return TileScheduler(
        params.scheduler,
        params.seqlens.queries,
        tile_m=plan.cluster_tile_m,
        balanced=plan.spec.causal,
        persistent=plan.persistent,
        ctas=plan.config.ctas,
    )


@dataclass(frozen=True)
class Cta:
    """What all the warp roles of a CTA share: its work tiles, its shared memory and its pipelines."""

    plan: Plan
    params: Params
    smem: cute.Pointer

    @classmethod
    def create(cls, plan: Plan, params: Params) -> "Cta":
        # ptxas would rather make the address again at each use than keep it, from a slow special register.
        # It cannot see through a shuffle.
        address = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()))
        return cls(plan, params, cute.make_ptr(Uint8, address, AddressSpace.smem, assumed_align=1024))

    @property
    def scheduler(self) -> TileScheduler:
        return make_scheduler(self.plan, self.params)

    @property
    def rank(self) -> Any:
        """This CTA's rank in its cluster."""
        return cute.arch.block_idx()[0] & 1 if self.plan.config.ctas > 1 else 0

    @property
    def _overhangs(self) -> bool:
        return self.plan.spec.causal and not self.plan.spec.varlen

    def work_tile(self, work_index: Int32) -> Coord:
        """Where a work tile starts. A causal one is shifted by the overhang, so a head's first may start below 0."""
        work = self.scheduler.work_tile(work_index)
        if self.plan.rotates_tiles:
            tile_m, params = self.plan.cluster_tile_m, self.params
            tile = rotated_tile(params.scheduler, divide(work.row, tile_m), work_index, params.by_rounds_to_repeat)
            return work._replace(row=tile * tile_m)
        return work._replace(row=work.row - self.params.overhang) if self._overhangs else work

    def warpgroup_start(self, warpgroup: Int32, work: Coord) -> Coord:
        """Where a consumer's rows of a work tile start. Rows below 0 are moved past the end, where TMA clips them.

        The CTAs of a pair take rows in turn, so that they have about as many steps to sit out.
        """
        row = work.row + (warpgroup * self.plan.config.ctas + self.rank) * self.plan.warpgroup_rows
        if self._overhangs:
            row = Int32(select_(row < 0, self.params.seqlens.queries.rows, row))
        return work._replace(row=row)

    def mask(self, work: Coord) -> Mask:
        return Mask.of(self.plan.spec, self.params.seqlens, work, self.plan.cluster_tile_m, self.plan.config.tile_n)

    def _smem_tensor(self, offset: Any, layout: cute.ComposedLayout) -> cute.Tensor:
        start = self.smem + (offset if isinstance(offset, int) else cute.assume(offset, divby=1024))
        return cute.make_tensor(cute.recast_ptr(start, layout.inner, element_type(self.plan.spec)), layout.outer)

    def k_smem(self) -> cute.Tensor:
        plan = self.plan
        return self._smem_tensor(0, smem_layout(plan, plan.config.tile_n, plan.padded_hd, plan.config.kv_stages))

    def v_smem(self) -> cute.Tensor:
        plan = self.plan
        layout = smem_layout(plan, plan.config.tile_n, plan.padded_hd_v, plan.config.kv_stages)
        return self._smem_tensor(plan.v_offset, layout)

    def _in_q_buffers(self, warpgroup: Int32, columns: int) -> cute.Tensor:
        """The first `columns` of each of a consumer's Q buffers."""
        plan = self.plan
        offset = plan.q_offset + warpgroup * (plan.q_buffers * plan.q_buffer_bytes)
        buffers = self._smem_tensor(offset, q_or_o_layout(plan, plan.q_buffer_columns, plan.q_buffers))
        shape = q_or_o_layout(plan, columns, plan.q_buffers).outer.shape
        return cute.make_tensor(buffers.iterator, cute.make_layout(shape, stride=buffers.stride))

    def q_smem(self, warpgroup: Int32) -> cute.Tensor:
        return self._in_q_buffers(warpgroup, self.plan.padded_hd)

    def o_smem(self, warpgroup: Int32) -> cute.Tensor:
        """The stages of a consumer's `o_pipeline`."""
        plan = self.plan
        if plan.stages_o:
            return self._smem_tensor(plan.staging_offset, q_or_o_layout(plan, plan.padded_hd_v, 1))
        return self._in_q_buffers(warpgroup, plan.padded_hd_v)

    def p_smem(self, warpgroup: Int32) -> cute.Tensor:
        plan = self.plan
        offset = plan.p_offset + warpgroup * plan.p_bytes
        return self._smem_tensor(offset, smem_layout(plan, plan.warpgroup_rows, plan.config.tile_n))

    def shares(self, warpgroup: Int32) -> ShareRing:
        size = SHARE_SLOTS * SHARE_BYTES
        offset = cute.assume(self.plan.share_offset + warpgroup * size, divby=size)
        return ShareRing(cute.recast_ptr(self.smem + offset, dtype=Int32))

    def _barriers(self, stages_before: Any) -> cute.Pointer:
        return cute.recast_ptr(self.smem + self.plan.barrier_offset, dtype=Int64) + 2 * stages_before

    def k_pipeline(self) -> Pipeline:
        config = self.plan.config
        return Pipeline(self._barriers(0), config.kv_stages, config.ctas)

    def v_pipeline(self) -> Pipeline:
        config = self.plan.config
        if self.plan.joint_stages:
            return _OneItemLater(self._barriers(0), config.kv_stages, config.ctas)
        return Pipeline(self._barriers(config.kv_stages), config.kv_stages, config.ctas)

    def q_pipeline(self, warpgroup: Any) -> Pipeline:
        plan = self.plan
        return Pipeline(self._barriers(2 * plan.config.kv_stages + warpgroup * plan.q_buffers), plan.q_buffers)

    def o_pipeline(self, warpgroup: Any) -> Pipeline:
        """The pipeline of the buffers that a consumer's O leaves through. One is released with an O in it."""
        plan = self.plan
        if plan.stages_o:
            return Pipeline(self._barriers(plan.pipeline_stages - plan.warpgroups + warpgroup), 1)
        return self.q_pipeline(warpgroup)

    def v_tail_barrier(self) -> cute.Pointer:
        return self._barriers(self.plan.pipeline_stages)
