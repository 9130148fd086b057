"""Rescales O when a row's `row_max` has risen. The correction warpgroup does it, or else the softmax warps.

The softmax sends the correction warpgroup one number for each row and PV GEMM, through the pipeline "scales". It is
the factor that O needs before the next PV GEMM or, after a work tile's last, the factor that normalizes O. A
speculative softmax rescales so rarely that it does so itself, and sends only the last.
"""

from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, const_expr, cute

from fmhatune_kernels.sm100 import epilogue, row_copy
from fmhatune_kernels.sm100.cta import Cta, Thread
from fmhatune_kernels.sm100.gemm import as_matrix
from fmhatune_kernels.sm100.plan import CHUNK
from fmhatune_kernels.sm100.work_tiles import WorkTile, for_each_work_tile


def send_scale(cta: Cta, thread: Thread, q_stage: Any, item: Int32, scale: Float32) -> None:
    pipeline = cta.pipeline("scales", q_stage)
    pipeline.producer_acquire(item)
    cta.scales(q_stage)[thread.row] = scale
    pipeline.producer_commit(item)


def receive_scale(cta: Cta, thread: Thread, q_stage: int, item: Int32) -> Float32:
    pipeline = cta.pipeline("scales", q_stage)
    pipeline.consumer_wait(item)
    scale = cta.scales(q_stage)[thread.row]
    pipeline.consumer_release(item)
    return scale


def final_item(cta: Cta, work: WorkTile) -> Int32:
    """The item of the pipelines "O" and "scales" with which a work tile ends."""
    return work.index if cta.plan.speculative else work.first_step + work.steps - 1


@cute.jit
def _scale_o_in_tmem(cta: Cta, thread: Thread, q_stage: Any, acc_scale: Float32, width: cutlass.Constexpr) -> None:
    o = as_matrix(cta.o(q_stage))
    for chunk in cutlass.range(cta.plan.padded_hd_v // width, unroll=1):
        values = row_copy.load_tmem(o, thread.warp, chunk, width)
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
        _scale_o_in_tmem(cta, thread, q_stage, acc_scale, CHUNK)
    cta.pipeline("O", q_stage).consumer_release(step)


@cute.jit
def rescale_o_before_p(cta: Cta, thread: Thread, q_stage: Any, step: Int32, acc_scale: Float32) -> None:
    """`rescale_o` for a speculative softmax, which holds back the PV GEMM of `step` by not yet signalling its P.

    The previous PV GEMM has completed once its P is released. If P has only S's one buffer, this step's S shows it.
    """
    if cute.arch.vote_any_sync(acc_scale < 1.0):
        if const_expr(cta.plan.releases_p):
            cta.p_pipeline(q_stage, len(cta.plan.p_parts) - 1).producer_acquire(step - 1 + cta.plan.config.p_buffers)
        _scale_o_in_tmem(cta, thread, q_stage, acc_scale, CHUNK // 2)  # The thread also holds its row of S.


@cute.jit
def _correct_work_tile(cta: Cta, thread: Thread, work: WorkTile) -> None:
    if const_expr(not cta.plan.speculative):
        for step in cutlass.range(work.first_step, work.first_step + work.steps - 1, unroll=1):
            for q_stage in cutlass.range_constexpr(cta.plan.q_stages):
                rescale_o(cta, thread, q_stage, step, receive_scale(cta, thread, q_stage, step))
    item = final_item(cta, work)
    for q_stage in cutlass.range(cta.plan.q_stages, unroll=1):
        epilogue.store_o(cta, thread, work.at, q_stage, item, receive_scale(cta, thread, q_stage, item))


def run_correction_warps(cta: Cta, thread: Thread) -> None:
    """Rescales O after each PV GEMM of a work tile but the last, and stores it after the last."""
    for_each_work_tile(cta, partial(_correct_work_tile, cta, thread))
