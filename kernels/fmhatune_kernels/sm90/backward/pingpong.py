"""The order of a consumer's work in ping-pong, where one makes its P and dS during all five of the other's GEMMs.

In its *slot* a consumer issues dQ, dV and dK of one step, and then S and dP of the next. The *leader*, consumer 0, is
half a step ahead, so the other's dS of the same step is not there yet. Its dQ is therefore that of the step before,
even across work tiles. Handing over the slot also hands over dS, which needs no barrier of its own.
"""

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.backward.cta import Step
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device.branches import when
from fmhatune_kernels.sm90.backward.consumer import FIRST_FREE_BARRIER, Consumer, sync_consumer
from fmhatune_kernels.sm90.backward.dq import DqAdder
from fmhatune_kernels.sm90.plan import WARPGROUP


class _PingPong:
    def __init__(self, consumer: Consumer) -> None:
        self._consumer, self._dq, self._leads = consumer, DqAdder(consumer.cta, consumer.warp), consumer.warpgroup == 0
        # The step before: its number, its Q tile and its K's item. Before the first, the leader's dQ is thrown away.
        self._previous = cute.make_rmem_tensor(3, Int32)
        self._previous.fill(0)
        self._previous[0] = Int32(-1)

    def _wait_for_slot(self) -> None:
        cute.arch.barrier(barrier_id=FIRST_FREE_BARRIER + self._consumer.warpgroup, number_of_threads=2 * WARPGROUP)

    def _hand_over_slot(self) -> None:
        other = 1 - self._consumer.warpgroup
        cute.arch.barrier_arrive(barrier_id=FIRST_FREE_BARRIER + other, number_of_threads=2 * WARPGROUP)

    def _step_of_dq(self, item: Int32, step: Step) -> list[Int32]:
        """The number, the Q tile and the item of the step whose dQ this consumer computes in `step`."""
        chosen = []
        for index, current in enumerate((step.number, step.q_tile, item)):
            chosen.append(Int32(cutlass.select_(self._leads, self._previous[index], current)))
            self._previous[index] = current
        return chosen

    def _step(self, work: Work, item: Int32, step: Step) -> None:
        """One step, which starts and ends in the middle of a slot."""
        consumer, dq, dv, dk = self._consumer, self._dq, self._consumer.dv, self._consumer.score_gradient
        consumer.issue_scores(item, step)
        self._hand_over_slot()
        sync_consumer(consumer.warp)  # The leader's last dQ GEMM read the buffer that this dS goes to.
        consumer.make_factors(work, step)
        consumer.dp.release_resident_after(item, step)
        number, q_tile, k_item = self._step_of_dq(item, step)
        self._wait_for_slot()
        dq.issue(number, k_item)
        if dv:
            dv.issue(step)
        wait_group(1 if dv else 0)
        dq.store(q_tile, wanted=number >= 0)
        dk.issue(step)
        done_with_k = cutlass.select_(self._leads, k_item != item, step.is_last)
        when(cutlass.Boolean(done_with_k), lambda: consumer.s.resident.consumer_release(k_item))
        dq.send(q_tile, wanted=number >= 0)
        if dv:
            dv.complete(step, later_gemms=1)
        dk.complete(step, later_gemms=0)

    def _work_tile(self, work: Work, first_step: Int32, item: Int32) -> None:
        """The slot is handed over for the stores at the end, so that they run beside the other consumer's GEMMs."""
        self._consumer.begin(work, item)
        self._wait_for_slot()
        self._consumer.cta.for_each_step(work, first_step, lambda step: self._step(work, item, step))
        self._hand_over_slot()
        self._consumer.store(work)

    def _last_dq(self) -> None:
        number, q_tile, item = (self._previous[index] for index in range(3))
        self._dq.issue(number, item)
        wait_group(0)
        self._dq.store(q_tile)
        self._dq.send(q_tile)

    def run(self) -> None:
        when(~self._leads, self._hand_over_slot)
        self._consumer.cta.for_each_work_tile(self._work_tile)
        when(self._leads, self._wait_for_slot)
        when(self._leads & (self._previous[0] >= 0), self._last_dq)
        self._dq.drain()


def run_in_pingpong(consumer: Consumer) -> None:
    """Runs a consumer warpgroup over all of its CTA's work tiles."""
    _PingPong(consumer).run()
