"""Rescales O when a row's `row_max` has risen. The correction warpgroup does it, or else the softmax warps.

The softmax sends the correction warpgroup one number for each row and PV GEMM, through the pipeline "scales". It is
the factor that O needs before the next PV GEMM or, after a work tile's last, the factor that normalizes O.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, const_expr, cute

from fmhatune_kernels.sm100 import epilogue, row_copy
from fmhatune_kernels.sm100.cta import Cta, Thread
from fmhatune_kernels.sm100.gemm import as_matrix
from fmhatune_kernels.sm100.plan import CHUNK


def send_scale(cta: Cta, thread: Thread, q_stage: Any, step: Int32, scale: Float32) -> None:
    pipeline = cta.pipeline("scales", q_stage)
    pipeline.producer_acquire(step)
    cta.scales(q_stage)[thread.row] = scale
    pipeline.producer_commit(step)


def _receive_scale(cta: Cta, thread: Thread, q_stage: int, step: Int32) -> Float32:
    pipeline = cta.pipeline("scales", q_stage)
    pipeline.consumer_wait(step)
    scale = cta.scales(q_stage)[thread.row]
    pipeline.consumer_release(step)
    return scale


@cute.jit
def _scale_o_in_tmem(cta: Cta, thread: Thread, q_stage: Any, acc_scale: Float32) -> None:
    o = as_matrix(cta.o(q_stage))
    for chunk in cutlass.range(cta.plan.padded_hd_v // CHUNK, unroll=1):
        values = row_copy.load_tmem(o, thread.warp, chunk, CHUNK)
        row_copy.wait_for_tmem_loads()
        row_copy.scale(values, acc_scale)
        row_copy.store_tmem(o, thread.warp, chunk, values)
    row_copy.wait_for_tmem_stores()


@cute.jit
def rescale_o(cta: Cta, thread: Thread, q_stage: Any, step: Int32, acc_scale: Float32) -> None:
    """Multiplies this thread's row of O by `acc_scale`, between the PV GEMMs of `step` and of the next step."""
    cta.pipeline("O", q_stage).consumer_wait(step)
    needed = cute.arch.vote_any_sync(acc_scale < 1.0) if const_expr(cta.plan.lazy) else True
    if needed:
        _scale_o_in_tmem(cta, thread, q_stage, acc_scale)
    cta.pipeline("O", q_stage).consumer_release(step)


@cute.jit
def run_correction_warps(cta: Cta, thread: Thread) -> None:
    """Rescales O after each PV GEMM of a work tile but the last, and stores it after the last."""
    step = Int32(0)
    for work_index in cutlass.range(cta.scheduler.work_count(), unroll=1):
        work = cta.scheduler.work_tile(work_index)
        for _ in cutlass.range(cta.mask(work).kv_tiles - 1, unroll=1):
            for q_stage in cutlass.range_constexpr(cta.plan.q_stages):
                rescale_o(cta, thread, q_stage, step, _receive_scale(cta, thread, q_stage, step))
            step += 1
        for q_stage in cutlass.range_constexpr(cta.plan.q_stages):
            epilogue.store_o(cta, thread, work, q_stage, step, _receive_scale(cta, thread, q_stage, step))
        step += 1
