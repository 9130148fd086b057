"""The MMA warp, which issues every GEMM of a pass in the plan's order.

Of the GEMMs that read an operand, the first waits for it and the last releases it.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, cute

from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device.branches import for_each, when
from fmhatune_kernels.sm100.backward import gemm
from fmhatune_kernels.sm100.backward.cta import Cta
from fmhatune_kernels.sm100.pipeline import fence_after_sync

_GRADIENTS = ("dv", "score_gradient")  # They are summed over a work tile's steps.


class _Step(NamedTuple):
    number: Int32  # among all of this CTA's steps
    work_item: Int32
    is_first: Any  # of its work tile, as is `is_last`
    is_last: Any


def _regions_read_by(cta: Cta, result: str) -> list[str]:
    a, b, _, _ = gemm.gemm_of(cta.plan, result)
    return [a.region, b.region]


class _Issuer:
    def __init__(self, cta: Cta) -> None:
        self._cta, self._plan = cta, cta.plan
        self._completions = cute.make_rmem_tensor(1, Int32)
        self._completions.fill(0)

    def _readers(self, region: str) -> list[str]:
        """The GEMMs of one step that read a region, in the order of their issue."""
        order = sorted(self._plan.gemm_order, key=lambda result: result not in self._plan.gemms_ahead)
        return [result for result in order if region in _regions_read_by(self._cta, result)]

    def _wait_for_operand(self, region: str, step: _Step) -> None:
        pipeline = self._cta.pipeline(region)
        if region.startswith("resident"):
            when(Boolean(step.is_first), lambda: pipeline.consumer_wait(step.work_item, fence=False))
        else:
            pipeline.consumer_wait(step.number, fence=False)

    def _release_operand(self, region: str, step: _Step) -> None:
        pipeline = self._cta.pipeline(region)
        if region.startswith("resident"):
            when(step.is_last, lambda: pipeline.consumer_release_after_gemms(step.work_item))
        elif self._cta.is_released(region):
            pipeline.consumer_release_after_gemms(step.number)

    def _acquire_columns(self, result: str, step: _Step) -> None:
        """Waits until nothing still needs what the GEMM's columns of tensor memory hold."""
        plan = self._plan
        if result == "s" and self._cta.is_released("s"):
            self._cta.pipeline("s").producer_acquire(step.number, fence=False)
        if plan.adds_to_dq and result == ("dp" if plan.dq_in_dp else "dq"):
            self._cta.pipeline("dq").producer_acquire(step.number, fence=False)
        holds_operand = {"s": plan.p_in_s, "dq" if plan.dq_in_dp else "dp": plan.ds_in_dp}
        if holds_operand.get(result) and plan.config.mma_order == "awaited":
            self._wait_for_issued_gemms()

    def _wait_for_issued_gemms(self) -> None:
        pipeline = self._cta.pipeline("completed")
        pipeline.producer_commit_after_gemms(self._completions[0])
        pipeline.consumer_wait(self._completions[0], fence=False)
        self._completions[0] += 1

    def issue(self, result: str, step: _Step) -> None:
        regions, pipeline = _regions_read_by(self._cta, result), self._cta.pipeline(result)
        for region in regions:
            if self._readers(region)[0] == result:
                self._wait_for_operand(region, step)
        self._acquire_columns(result, step)
        fence_after_sync()
        items = [step.work_item if region.startswith("resident") else step.number for region in regions]
        gemm.issue(self._cta, result, items, accumulate=result in _GRADIENTS and ~step.is_first)
        if result in _GRADIENTS:
            when(step.is_last, lambda: pipeline.producer_commit_after_gemms(step.work_item))
        else:
            pipeline.producer_commit_after_gemms(step.number)
        for region in regions:
            if self._readers(region)[-1] == result:
                self._release_operand(region, step)


def run_mma_warp(cta: Cta) -> None:
    plan, issuer = cta.plan, _Issuer(cta)

    def issue_work_tile(work: Work, first_step: Int32, work_item: Int32) -> None:
        last_step = first_step + work.steps - 1

        def begin() -> None:
            for result in plan.gemms_ahead:
                issuer.issue(result, _Step(first_step, work_item, True, first_step == last_step))

        def issue_step(number: Int32) -> None:
            step = _Step(number, work_item, number == first_step, number == last_step)
            next_step = _Step(number + 1, work_item, False, number + 1 == last_step)
            for result in plan.gemm_order:
                if result in plan.gemms_ahead:
                    when(~step.is_last, lambda result=result: issuer.issue(result, next_step))
                else:
                    issuer.issue(result, step)

        when(work.tiles > 0, begin)
        for_each(first_step, last_step + 1, issue_step)

    cta.for_each_work_tile(issue_work_tile)
