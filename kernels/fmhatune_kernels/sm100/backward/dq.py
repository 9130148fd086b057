"""The dQ warps, which add each step's part of dQ to the Q tile's accumulator in global memory.

They take all of it into their registers first, since the next GEMM needs its columns. The accumulator keeps the order
of those registers, in which every access of a warp is 512 adjacent bytes.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, Uint32, cute

from fmhatune_kernels.backward import bulk
from fmhatune_kernels.backward.cta import Step
from fmhatune_kernels.backward.finish import DqOrder
from fmhatune_kernels.backward.passes import FLOAT_BYTES
from fmhatune_kernels.backward.q_tiles import FLOATS, run_of
from fmhatune_kernels.device import ptx
from fmhatune_kernels.sm100.backward import fragments
from fmhatune_kernels.sm100.backward.cta import Cta
from fmhatune_kernels.sm100.backward.fragments import GROUP, HALF
from fmhatune_kernels.sm100.backward.plan import DQ_STAGING_BUFFERS, Pass
from fmhatune_kernels.sm100.pipeline import fence_smem_for_gemm
from fmhatune_kernels.sm100.plan import CHUNK, WARP, WARPS
from fmhatune_kernels.sm100.row_copy import as_tensor

_ACCESS_BYTES = WARP * FLOATS * FLOAT_BYTES
Vector = Sequence[Float32]  # a thread's pairs of two rows


def accumulator_order(plan: Pass) -> DqOrder:
    """Where each value of the accumulator belongs. Its vectors are in the order of (warp, group, half, lane)."""
    per_thread = plan.dq_columns // FLOATS

    def order(vector: Int32) -> list[tuple[Int32, Int32]]:
        lane, access = Uint32(vector) % WARP, Uint32(vector) // WARP
        warp, of_thread = access // per_thread, access % per_thread
        row = Int32(warp * WARP + of_thread % 2 * HALF + lane // 4)
        column = Int32(of_thread // 2 * GROUP + lane % 4 * 2)
        places = [(row + down, column + right) for down in (0, 8) for right in (0, 1)]
        return [(query, channel) for channel, query in places] if plan.config.dq_transposed else places

    return order


def _add_from_registers(vectors: Sequence[Vector], target: cute.Pointer) -> None:
    own = target + cute.arch.lane_idx() * FLOATS
    for index, vector in enumerate(vectors):
        bulk.add_from_registers(as_tensor(vector), own, index * _ACCESS_BYTES)


def _add_by_tma(cta: Cta, warp: Int32, vectors: Sequence[Vector], target: cute.Pointer) -> None:
    """Sends a chunk at a time through the warp's own staging buffers, so it waits for no other warp."""
    floats, at_once = WARP * CHUNK, CHUNK // FLOATS
    for chunk in range(len(vectors) // at_once):
        staging = cta.pointer("dq", Float32) + (warp * DQ_STAGING_BUFFERS + chunk % DQ_STAGING_BUFFERS) * floats
        cute.arch.cp_async_bulk_wait_group(DQ_STAGING_BUFFERS - 1, read=True)
        cute.arch.sync_warp()
        own = Int32((staging + cute.arch.lane_idx() * FLOATS).toint())
        for index in range(at_once):
            ptx.store("shared", own + index * _ACCESS_BYTES, *vectors[chunk * at_once + index])
        fence_smem_for_gemm(ctas=1)
        cute.arch.sync_warp()
        bulk.add(staging, target + chunk * floats, floats * FLOAT_BYTES)


def run_dq_warps(cta: Cta, warp: Int32) -> None:
    plan, pipeline = cta.plan, cta.pipeline("dq")
    by_tma = plan.config.dq_path == "tma"

    def add(step: Step) -> None:
        pipeline.consumer_wait(step.number)
        groups = fragments.load_tmem(cta.tmem_address("dq") + fragments.lanes_of(warp), plan.dq_columns)
        pipeline.consumer_release(step.number)
        vectors = [(*group[row], *group[row + 1]) for group in groups for row in (0, 2)]
        target = run_of(cta.params.dq_accum, step.q_tile * WARPS + warp, WARP * plan.dq_columns)
        if by_tma:
            _add_by_tma(cta, warp, vectors, target)
        else:
            _add_from_registers(vectors, target)

    cta.for_each_work_tile(lambda work, first_step, _: cta.for_each_step(work, first_step, add))
    if by_tma:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
