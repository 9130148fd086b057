"""The kernel's parameters, and a CTA's shared memory, tensor memory and pipelines, laid out as the plan says."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import tcgen05

from fmhatune_kernels.device.mask import Mask, SeqlenInfo
from fmhatune_kernels.device.scaling import Scaling
from fmhatune_kernels.device.scheduler import TileScheduler
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.device.tile_order import SchedulerParams
from fmhatune_kernels.device.tma import TmaTensor
from fmhatune_kernels.sm100.gemm import Gemm, as_matrix, in_smem, in_tmem
from fmhatune_kernels.sm100.pipeline import Pipeline
from fmhatune_kernels.sm100.plan import ROWS, STORE_COLUMNS, WARP, Plan

_P_PIPELINES = ("P", "P tail")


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
    seqlens: SeqlenInfo
    scheduler: SchedulerParams
    sinks: Any  # a tensor of one logit for each query head, or None


class Thread(NamedTuple):
    """A softmax or correction thread: its warpgroup within its role, and its warp within that."""

    warpgroup: Int32
    warp: Int32

    @property
    def row(self) -> Int32:
        """Its row of a Q stage. It is read anew at each use, or the addresses made of it would stay in registers."""
        index = llvm.inline_asm(Int32.mlir_type, [], "mov.u32 $0, %tid.x;", "=r", has_side_effects=True)
        return Int32(index) & (ROWS - 1)


def qk_gemm(plan: Plan) -> Gemm:
    return Gemm.qk(element_type(plan.spec), plan.padded_hd, plan.config.tile_n, plan.ctas)


def pv_gemm(plan: Plan) -> Gemm:
    return Gemm.pv(element_type(plan.spec), plan.padded_hd_v, plan.config.tile_n, plan.ctas, plan.p_in_tmem)


def tma_box_layout(plan: Plan, name: str) -> cute.ComposedLayout:
    """The shared-memory layout of what one TMA copy of "Q", "K", "V" or "O" moves, as (seq, hd)."""
    if name == "O":
        atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, element_type(plan.spec))
        return cute.tile_to_shape(atom, (WARP, STORE_COLUMNS), order=(0, 1))
    if name == "V":
        return cute.select(as_matrix(pv_gemm(plan).b_layout()), mode=[1, 0])
    return as_matrix(qk_gemm(plan).a_layout() if name == "Q" else qk_gemm(plan).b_layout())


def make_scheduler(plan: Plan, params: Params) -> TileScheduler:
    """The plan's tile scheduler. Under the schedule "grid", even causal work tiles keep their natural order."""
    return TileScheduler(
        params.scheduler,
        params.seqlens.queries,
        tile_m=plan.cluster_tile_m,
        balanced=plan.spec.causal and plan.config.schedule != "grid",
        persistent=plan.persistent,
        ctas=plan.ctas,
    )


@dataclass(frozen=True)
class Cta:
    """What all the warp roles of a CTA share: its work tiles, its memories and its pipelines.

    A *Q stage* is 128 of the CTA's query rows, with an S, a P and an O of their own. There are one or two.
    """

    plan: Plan
    params: Params
    smem: cute.Pointer
    tmem: Any = None  # known once it is allocated

    @classmethod
    def create(cls, plan: Plan, params: Params) -> "Cta":
        return cls(plan, params, cute.arch.get_dyn_smem(Uint8, alignment=1024))

    @property
    def scheduler(self) -> TileScheduler:
        return make_scheduler(self.plan, self.params)

    def work_tile_of_cluster(self, cluster: Int32) -> Coord:
        """The work tile that was meant for another cluster of the launch."""
        return replace(self.scheduler, cluster=cluster).work_tile(Int32(0))

    def mask(self, work: Coord) -> Mask:
        return Mask.of(self.plan.spec, self.params.seqlens, work, self.plan.cluster_tile_m, self.plan.config.tile_n)

    @property
    def rank(self) -> Int32:
        """This CTA's rank in its pair. Rank 0 is the leader."""
        return cute.arch.block_idx()[0] & 1 if self.plan.ctas > 1 else Int32(0)

    def q_stage_start(self, work: Coord, q_stage: Any) -> Coord:
        """Where this CTA's rows of a Q stage start. A pair's GEMM has 256 adjacent rows, the leader's first."""
        return work._replace(row=work.row + (q_stage * self.plan.ctas + self.rank) * ROWS)

    def smem_address(self, name: str, index: Any = 0) -> cute.Pointer:
        """The address of buffer number `index` in one of the plan's shared-memory regions."""
        region = self.plan.smem_region(name)
        offset = region.start + index * region.pitch
        return self.smem + (offset if isinstance(offset, int) else cute.assume(offset, divby=min(region.pitch, 1024)))

    def smem_tensor(self, name: str, index: Any, layout: cute.ComposedLayout) -> cute.Tensor:
        return in_smem(self.smem_address(name, index), layout, element_type(self.plan.spec))

    def tma_box(self, name: str, index: Any) -> cute.Tensor:
        return self.smem_tensor(name, index, tma_box_layout(self.plan, name))

    def v_tail_barrier(self) -> cute.Pointer:
        return cute.recast_ptr(self.smem_address("V tail barrier"), dtype=Int64)

    def scales(self, q_stage: Any) -> cute.Tensor:
        """The buffer through which the softmax sends each row's factor for O to the correction warpgroup."""
        return cute.make_tensor(cute.recast_ptr(self.smem_address("scales", q_stage), dtype=Float32), ROWS)

    def _tmem_address(self, name: str, index: Any) -> cute.Pointer:
        region = self.plan.tmem_region(name)
        offset = region.start + index * region.pitch
        return self.tmem + (offset if isinstance(offset, int) else cute.assume(offset, divby=16))

    def _buffer_index(self, name: str, q_stage: Any, step: Int32) -> Any:
        pipeline = self.pipeline(name, q_stage)
        return q_stage * pipeline.stages + pipeline.stage(step)

    def s(self, q_stage: Any, step: Int32) -> cute.Tensor:
        address = self._tmem_address("S", self._buffer_index("S", q_stage, step))
        return in_tmem(address, qk_gemm(self.plan).c_layout(), Float32)

    def p(self, q_stage: Any, step: Int32) -> cute.Tensor:
        gemm, index = pv_gemm(self.plan), self._buffer_index("P", q_stage, step)
        if self.plan.p_in_tmem:
            return in_tmem(self._tmem_address("P", index), gemm.a_tmem_layout(), gemm.dtype)
        return self.smem_tensor("P", index, gemm.a_layout())

    def o(self, q_stage: Any) -> cute.Tensor:
        return in_tmem(self._tmem_address("O", q_stage), pv_gemm(self.plan).c_layout(), Float32)

    def pipeline(self, name: str, q_stage: Any = 0) -> Pipeline:
        """One of the plan's pipelines. The Q stages share those of K and V, and have their own of all the others."""
        shapes = self.plan.pipelines
        index = [shape.name for shape in shapes].index(name)
        stages = shapes[index].stages
        stages_before = sum(shape.copies * shape.stages for shape in shapes[:index])
        barriers = cute.recast_ptr(self.smem_address("barriers", stages_before + q_stage * stages), dtype=Int64)
        if name in ("scales", "stagger"):
            return Pipeline(barriers, stages, fenced=False)
        is_p = name in _P_PIPELINES
        relaxed = self.plan.config.pair_waits == "relaxed"
        in_smem = is_p and not self.plan.p_in_tmem
        return Pipeline(barriers, stages, self.plan.ctas, is_p or name in ("S", "O"), relaxed, in_smem)

    def p_pipeline(self, q_stage: Any, part: int) -> Pipeline:
        return self.pipeline(_P_PIPELINES[part], q_stage)
