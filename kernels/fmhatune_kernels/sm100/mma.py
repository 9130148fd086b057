"""The MMA warps, which issue the QK GEMM, S = Q K', and the PV GEMM, O += P V.

With a warp for each GEMM, S runs as far ahead as its buffers allow, and neither GEMM queues behind the other's waits.
Where P lies inside S, QK then waits for the PV that reads its buffer. One warp for both spares that wait, but relies on
the order of GEMMs with different accumulators, which the PTX manual does not promise.
"""

from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.sm100.cta import Cta, pv_gemm, qk_gemm
from fmhatune_kernels.sm100.work_tiles import Loop, WorkTile


class _Step(NamedTuple):
    number: Int32  # among all of this CTA's steps
    work_index: Int32
    first: Boolean  # of its work tile, as is `last`
    last: Boolean


def _issue_qk(cta: Cta, q_stage: int, step: _Step) -> None:
    gemm = qk_gemm(cta.plan)
    q_pipeline = cta.pipeline("Q", q_stage)
    k_pipeline = cta.pipeline("K")
    s_pipeline = cta.pipeline("S", q_stage)
    # The fence after the last of these waits serves them all.
    when(step.first, lambda: q_pipeline.consumer_wait(step.work_index, fence=cta.plan.in_order))
    if q_stage == 0:
        k_pipeline.consumer_wait(step.number, fence=cta.plan.in_order)
    if not cta.plan.in_order:
        s_pipeline.producer_acquire(step.number)
    q = cta.smem_tensor("Q", q_stage, gemm.a_layout())
    k = cta.smem_tensor("K", k_pipeline.stage(step.number), gemm.b_layout())
    gemm.issue(cta.s(q_stage, step.number), q, k, False)
    s_pipeline.producer_commit_after_gemms(step.number)
    when(step.last, lambda: q_pipeline.consumer_release_after_gemms(step.work_index))
    if q_stage == cta.plan.q_stages - 1:
        k_pipeline.consumer_release_after_gemms(step.number)


def _issue_pv(cta: Cta, q_stage: int, step: _Step) -> None:
    """O changes hands at every step, or under a speculative softmax only at the ends of a work tile."""
    plan, gemm = cta.plan, pv_gemm(cta.plan)
    v_pipeline = cta.pipeline("V")
    o_pipeline = cta.pipeline("O", q_stage)
    if q_stage == 0:
        v_pipeline.consumer_wait(step.number)
    if plan.speculative:
        when(step.first, lambda: o_pipeline.producer_acquire(step.work_index, fence=False))
    else:
        o_pipeline.producer_acquire(step.number, fence=False)
    v = cta.smem_tensor("V", v_pipeline.stage(step.number), gemm.b_layout())
    for part, columns in enumerate(plan.p_parts):
        p_pipeline = cta.p_pipeline(q_stage, part)
        p_pipeline.consumer_wait(step.number)
        gemm.issue(cta.o(q_stage), cta.p(q_stage, step.number), v, True if part else ~step.first, columns)
        if plan.releases_p:
            p_pipeline.consumer_release_after_gemms(step.number)
    if plan.p_in_s and not plan.in_order:
        cta.pipeline("S", q_stage).consumer_release_after_gemms(step.number, in_both_ctas=False)
    if plan.speculative:
        when(step.last, lambda: o_pipeline.producer_commit_after_gemms(step.work_index))
    else:
        o_pipeline.producer_commit_after_gemms(step.number)
    if q_stage == plan.q_stages - 1:
        v_pipeline.consumer_release_after_gemms(step.number)


@cute.jit
def _for_each_step(action: cutlass.Constexpr, work: WorkTile) -> None:
    for done in cutlass.range(work.steps, unroll=1):
        action(_Step(work.first_step + done, work.index, done == 0, done == work.steps - 1))


def _run_one_gemm(cta: Cta, loop: Loop, issue: cutlass.Constexpr) -> Int32:
    def issue_all(step: _Step) -> None:
        for q_stage in range(cta.plan.q_stages):
            issue(cta, q_stage, step)

    return loop(partial(_for_each_step, issue_all))[1]


def run_qk_mma_warp(cta: Cta, loop: Loop) -> None:
    steps = _run_one_gemm(cta, loop, _issue_qk)
    if cta.plan.p_in_s:
        for q_stage in range(cta.plan.q_stages):
            cta.pipeline("S", q_stage).producer_tail(steps)


def run_pv_mma_warp(cta: Cta, loop: Loop) -> None:
    _run_one_gemm(cta, loop, _issue_pv)


class _TrailingPv:
    """The PV GEMMs of a warp that issues both. They trail QK by as many steps as S has buffers, across work tiles."""

    def __init__(self, cta: Cta) -> None:
        self._cta, self._lag = cta, cta.plan.config.s_buffers
        # A bit for each QK step, the latest lowest, that is set if the step ended a work tile.
        self._ends = cute.make_rmem_tensor(1, Int32)
        self._work_index = cute.make_rmem_tensor(1, Int32)
        self._ends.fill(1)
        self._work_index.fill(0)

    def _step(self, qk_step: Int32) -> _Step:
        first, last = ((self._ends[0] & (1 << bit)) != 0 for bit in (self._lag, self._lag - 1))
        return _Step(qk_step - self._lag, self._work_index[0], first, last)

    def issue(self, q_stage: int, qk_step: Int32) -> None:
        when(qk_step >= self._lag, lambda: _issue_pv(self._cta, q_stage, self._step(qk_step)))

    def advance(self, qk_step: Int32, ends_work_tile: Boolean) -> None:
        self._work_index[0] += Int32(self._step(qk_step).last & (qk_step >= self._lag))
        self._ends[0] = self._ends[0] * 2 + Int32(ends_work_tile)


def run_mma_warp(cta: Cta, loop: Loop) -> None:
    """Issues each Q stage's PV GEMM and, straight after it, the QK GEMM that overwrites its P."""
    pv, q_stages = _TrailingPv(cta), range(cta.plan.q_stages)

    def issue_both(step: _Step) -> None:
        for q_stage in q_stages:
            pv.issue(q_stage, step.number)
            _issue_qk(cta, q_stage, step)
        pv.advance(step.number, step.last)

    _, steps = loop(partial(_for_each_step, issue_both))
    for ahead in range(cta.plan.config.s_buffers):
        for q_stage in q_stages:
            pv.issue(q_stage, steps + ahead)
        pv.advance(steps + ahead, Boolean(False))
