"""The order of a consumer's work, when the consumers do not take turns.

A step has two batches of GEMMs: S and dP, and then the gradients. The arithmetic that makes P and dS lies between them.
"""

from cutlass import Int32, cute
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.backward.cta import Step
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.sm90.backward.consumer import FIRST_FREE_BARRIER, Consumer
from fmhatune_kernels.sm90.backward.cta import ds_buffer
from fmhatune_kernels.sm90.backward.dq import DqAdder
from fmhatune_kernels.sm90.backward.plan import DS_BUFFERS
from fmhatune_kernels.sm90.plan import WARPGROUP


def _accumulate(consumer: Consumer, item: Int32, step: Step) -> None:
    """The second batch of a pass that does not add to dQ."""
    for gradient in consumer.gradients:
        gradient.issue(step.number)
    for scores in filter(None, (consumer.s, consumer.dp)):
        scores.release_resident_after(item, step)
    for issued, gradient in enumerate(consumer.gradients, 1):
        gradient.complete(step.number, later_gemms=len(consumer.gradients) - issued)


def _ds_barrier(warpgroup: Int32, step: Step) -> dict[str, Int32 | int]:
    """The named barrier at which a consumer waits for both halves of a step's dS.

    A consumer arrives only after its previous dQ GEMM, so passing the barrier also frees the other buffer of dS.
    """
    barrier = FIRST_FREE_BARRIER + warpgroup * DS_BUFFERS + ds_buffer(step.number)
    return {"barrier_id": barrier, "number_of_threads": 2 * WARPGROUP}


def _accumulate_with_dq(consumer: Consumer, dq: DqAdder, item: Int32, step: Step) -> None:
    """The second batch: dV while the other consumer finishes its dS, then dQ, and dK while dQ leaves."""
    cute.arch.barrier_arrive(**_ds_barrier(1 - consumer.warpgroup, step))
    if consumer.dv:
        consumer.dv.issue(step.number)
    cute.arch.barrier(**_ds_barrier(consumer.warpgroup, step))
    dq.issue(step.number, item)
    consumer.score_gradient.issue(step.number)
    consumer.dp.release_resident_after(item, step)
    if consumer.dv:
        consumer.dv.complete(step.number, later_gemms=2)
    wait_group(1)
    dq.store(step.q_tile)
    dq.send(step.q_tile)
    consumer.s.release_resident_after(item, step)
    consumer.score_gradient.complete(step.number, later_gemms=0)


def run_freely(consumer: Consumer) -> None:
    """Runs a consumer warpgroup over all of its CTA's work tiles."""
    cta = consumer.cta
    dq = DqAdder(cta, consumer.warp) if cta.plan.adds_to_dq else None

    def run_step(work: Work, item: Int32, step: Step) -> None:
        consumer.issue_scores(item, step)
        consumer.make_factors(work, step)
        if dq:
            _accumulate_with_dq(consumer, dq, item, step)
        else:
            _accumulate(consumer, item, step)

    def run_work_tile(work: Work, first_step: Int32, item: Int32) -> None:
        consumer.begin(work, item)
        cta.for_each_step(work, first_step, lambda step: run_step(work, item, step))
        consumer.store(work)

    cta.for_each_work_tile(run_work_tile)
    if dq:
        dq.drain()
