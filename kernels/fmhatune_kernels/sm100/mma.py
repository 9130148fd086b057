"""The two MMA warps. One issues the QK GEMM, S = Q K', and the other the PV GEMM, O += P V.

With a warp for each, S runs as far ahead as its buffers allow, and neither GEMM queues behind the other's waits.
Nothing relies on the order of GEMMs with different accumulators, which the PTX manual does not promise.
"""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from fmhatune_kernels.sm100.cta import Cta, pv_gemm, qk_gemm


@cute.jit
def _issue_qk(cta: Cta, q_stage: cutlass.Constexpr, work_index: Int32, step: Int32, done: Int32, last: Int32) -> None:
    """Issues one Q stage's QK GEMM. `done` counts the work tile's steps before this one, and ends at `last`."""
    gemm = qk_gemm(cta.plan)
    q_pipeline = cta.pipeline("Q", q_stage)
    s_pipeline = cta.pipeline("S", q_stage)
    if done == 0:
        q_pipeline.consumer_wait(work_index)
    s_pipeline.producer_acquire(step)
    q = cta.smem_tensor("Q", q_stage, gemm.a_layout())
    k = cta.smem_tensor("K", cta.pipeline("K").stage(step), gemm.b_layout())
    gemm.issue(cta.s(q_stage, step), q, k, False)
    s_pipeline.producer_commit_after_gemms(step)
    if done == last:
        q_pipeline.consumer_release_after_gemms(work_index)


@cute.jit
def run_qk_mma_warp(cta: Cta) -> None:
    step = Int32(0)
    for work_index in cutlass.range(cta.scheduler.work_count(), unroll=1):
        kv_tiles = cta.mask(cta.scheduler.work_tile(work_index)).kv_tiles
        for done in cutlass.range(kv_tiles, unroll=1):
            cta.pipeline("K").consumer_wait(step)
            for q_stage in cutlass.range_constexpr(cta.plan.q_stages):
                _issue_qk(cta, q_stage, work_index, step, done, kv_tiles - 1)
            cta.pipeline("K").consumer_release_after_gemms(step)
            step += 1
    if const_expr(cta.plan.p_in_s):
        for q_stage in cutlass.range_constexpr(cta.plan.q_stages):
            cta.pipeline("S", q_stage).producer_tail(step)


def _issue_pv(cta: Cta, q_stage: int, step: Int32, accumulate: Boolean) -> None:
    """Issues one Q stage's PV GEMM. Where P lies inside S, it is this GEMM's completion that releases S's buffer."""
    gemm = pv_gemm(cta.plan)
    p_pipeline = cta.pipeline("P", q_stage)
    o_pipeline = cta.pipeline("O", q_stage)
    o_pipeline.producer_acquire(step, fence=False)  # The fence after the next wait serves both.
    p_pipeline.consumer_wait(step)
    v = cta.smem_tensor("V", cta.pipeline("V").stage(step), gemm.b_layout())
    gemm.issue(cta.o(q_stage), cta.p(q_stage, step), v, accumulate)
    if cta.plan.p_in_s:
        cta.pipeline("S", q_stage).consumer_release_after_gemms(step, in_both_ctas=False)
    else:
        p_pipeline.consumer_release_after_gemms(step)
    o_pipeline.producer_commit_after_gemms(step)


@cute.jit
def run_pv_mma_warp(cta: Cta) -> None:
    step = Int32(0)
    for work_index in cutlass.range(cta.scheduler.work_count(), unroll=1):
        kv_tiles = cta.mask(cta.scheduler.work_tile(work_index)).kv_tiles
        for done in cutlass.range(kv_tiles, unroll=1):
            cta.pipeline("V").consumer_wait(step)
            for q_stage in cutlass.range_constexpr(cta.plan.q_stages):
                _issue_pv(cta, q_stage, step, done > 0)
            cta.pipeline("V").consumer_release_after_gemms(step)
            step += 1
