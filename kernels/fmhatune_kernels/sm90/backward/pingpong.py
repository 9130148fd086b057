"""The order of a consumer's work in ping-pong, where one makes its P and dS during all five of the other's GEMMs.

In its *slot* a consumer issues dQ, dK and dV of one step, and then S and dP of the next. The *leader*, consumer 0, is
half a step ahead, so the other's dS of the same step is not there yet. Its dQ is therefore that of the step before,
even across work tiles. Handing over the slot also hands over dS, which needs no barrier of its own.
"""

from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Boolean, Int32, cute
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
        # Of the latest step, and of the one whose dQ is due: its number, its Q tile and its K's item.
        self._latest, self._due = (cute.make_rmem_tensor(3, Int32) for _ in range(2))
        self._latest.fill(0)
        self._latest[0] = Int32(-1)  # Before the first step, the leader's dQ is thrown away.

    def _wait_for_slot(self) -> None:
        cute.arch.barrier(barrier_id=FIRST_FREE_BARRIER + self._consumer.warpgroup, number_of_threads=2 * WARPGROUP)

    def _hand_over_slot(self) -> None:
        other = 1 - self._consumer.warpgroup
        cute.arch.barrier_arrive(barrier_id=FIRST_FREE_BARRIER + other, number_of_threads=2 * WARPGROUP)

    def _make_factors(self, work: Work, item: Int32, step: Step, meanwhile: Callable[[], None] | None = None) -> None:
        """The work between two slots. It also chooses the step whose dQ the next slot computes."""
        consumer = self._consumer
        sync_consumer(consumer.warp)  # The leader's last dQ GEMM read the buffer that this dS goes to.
        consumer.make_factors(work, step, meanwhile)
        consumer.dp.release_resident_after(item, step)
        for index, current in enumerate((step.number, step.q_tile, item)):
            self._due[index] = Int32(cutlass.select_(self._leads, self._latest[index], current))
            self._latest[index] = current

    def _issue_gradients(self, item: Int32, step_number: Int32, ends_work_tile: bool) -> None:
        """Starts a slot. dQ leaves the registers during dK, whose Q is then released during dV."""
        consumer, dq, dv, dk = self._consumer, self._dq, self._consumer.dv, self._consumer.score_gradient
        number, q_tile, k_item = (self._due[index] for index in range(3))
        self._wait_for_slot()
        dq.issue(number, k_item)
        dk.issue(step_number)
        wait_group(1)
        dq.store(q_tile, wanted=number >= 0)
        if dv:
            dv.issue(step_number)
        done_with_k = cutlass.select_(self._leads, k_item != item, Boolean(ends_work_tile))
        when(Boolean(done_with_k), lambda: consumer.s.resident.consumer_release(k_item))

    def _send_dq(self) -> None:
        """Its fence waits until dQ is in shared memory, which is slow behind the GEMMs' operands."""
        self._dq.send(self._due[1], wanted=self._due[0] >= 0)

    def _first_step(self, work: Work, item: Int32, step: Step) -> None:
        self._wait_for_slot()
        self._consumer.issue_scores(item, step)
        self._hand_over_slot()
        self._make_factors(work, item, step)

    def _later_step(self, work: Work, item: Int32, step: Step) -> None:
        """One slot and the work after it. The slot's other work lies where a GEMM is running."""
        consumer, before = self._consumer, step.number - 1
        sends_late = consumer.plan.config.dq_path == "tma_late"
        self._issue_gradients(item, before, ends_work_tile=False)
        consumer.score_gradient.complete(before, later_gemms=1 if consumer.dv else 0)
        consumer.s.streamed.consumer_wait(step.number)
        wait_group(0)  # ptxas gives S the registers of dQ, P and dS only after a wait that leaves no GEMM running.
        consumer.s.issue(item, step)
        if consumer.dv:
            consumer.dv.release(before)
        if not sends_late:
            self._send_dq()
        consumer.dp.streamed.consumer_wait(step.number)
        consumer.dp.issue(item, step)
        self._hand_over_slot()
        self._make_factors(work, item, step, meanwhile=self._send_dq if sends_late else None)

    def _work_tile(self, work: Work, first_step: Int32, item: Int32) -> None:
        """Its first slot has only S and dP, and its last only the gradients."""
        consumer = self._consumer

        def run_steps() -> None:
            later, first = partial(self._later_step, work, item), partial(self._first_step, work, item)
            consumer.cta.for_each_step(work, first_step, later, first)
            last = first_step + work.steps - 1
            self._issue_gradients(item, last, ends_work_tile=True)
            self._hand_over_slot()
            self._send_dq()
            for gradient in consumer.gradients:
                gradient.complete(last, later_gemms=0)

        consumer.begin(work, item)
        when(work.tiles > 0, run_steps)
        consumer.store(work)

    def _last_dq(self) -> None:
        number, q_tile, item = (self._latest[index] for index in range(3))
        self._dq.issue(number, item)
        wait_group(0)
        self._dq.store(q_tile)
        self._dq.send(q_tile)

    def run(self) -> None:
        when(~self._leads, self._hand_over_slot)
        self._consumer.cta.for_each_work_tile(self._work_tile)
        when(self._leads, self._wait_for_slot)
        when(self._leads & (self._latest[0] >= 0), self._last_dq)
        self._dq.drain()


def run_in_pingpong(consumer: Consumer) -> None:
    """Runs a consumer warpgroup over all of its CTA's work tiles."""
    _PingPong(consumer).run()
