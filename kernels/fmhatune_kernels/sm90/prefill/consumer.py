"""A consumer warpgroup of the prefill kernel. It runs the forward main loop on the items that it has rows of."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from fmhatune_kernels.device.branches import either, for_each, when
from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.vectors import VECTOR
from fmhatune_kernels.prefill.outputs import finish_row, place_in, row_start
from fmhatune_kernels.prefill.work import Work, WorkRing
from fmhatune_kernels.sm90 import epilogue, mainloop, steps
from fmhatune_kernels.sm90.consumer import Consumer
from fmhatune_kernels.sm90.cta import Cta
from fmhatune_kernels.sm90.fragments import by_rows, converted, lane_in_row, row_of


@dataclass(frozen=True)
class PrefillCta(Cta):
    """A CTA whose work tiles are described in its ring."""

    plan: Any  # a `PrefillPlan`
    params: Any  # the prefill kernels' `Params`

    @property
    def ring(self) -> WorkRing:
        return WorkRing(self.plan.dealing, self.smem + self.plan.ring_offset)


class PrefillConsumer(Consumer):
    cta: PrefillCta

    @property
    def offset(self) -> Int32:
        """This warpgroup's first row within a work tile."""
        return self.warpgroup * self.plan.warpgroup_rows

    def mask_and_first_row(self, work_index: Int32) -> tuple[Mask, Int32]:
        ring = self.cta.ring
        return ring.mask(work_index, self.cta.params.heads.by_group), ring.first_row(work_index) + self.offset

    def _own_rows(self, item: Work) -> list[Int32]:
        return [item.first_row + self.offset + row_of(index) for index in range(self.softmax.rows)]

    def finalize_softmax(self, work_index: Int32) -> list[Float32]:
        item, row_max, row_sums = self.cta.ring.read(work_index), self.softmax.row_max, self.softmax.whole_row_sums()
        return [
            finish_row(self.cta.params, item, row, row_max[index], row_sums[index], lane_in_row() == 0)
            for index, row in enumerate(self._own_rows(item))
        ]

    def _store_row(self, item: Work, row: Int32, rounded: cute.Tensor) -> None:
        params, values = self.cta.params, epilogue.gather_vectors(rounded)

        def store() -> None:
            epilogue.store_row(values, row_start(params.o, place_in(params, item, row)), self.plan.spec.head_size_v)

        when(row < item.rows, store)

    def _store_partial_row(self, item: Work, row: Int32, values: cute.Tensor) -> None:
        def store() -> None:
            start = self.cta.params.partial_o[item.partial + row, None].iterator
            own = start + cute.assume(2 * lane_in_row(), divby=2)
            for pair in range(self.plan.spec.head_size_v // VECTOR):
                cute.make_tensor(own + pair * VECTOR, 2).store(values[(None, pair),].load())

        when(row < item.rows, store)

    def store_o(self, work_index: Int32, o_scales: list[Float32]) -> None:
        item = self.cta.ring.read(work_index)

        def store_whole() -> None:
            rounded = by_rows(converted(self.normalized_o(o_scales), self.cta.params.o.element_type))
            for index, row in enumerate(self._own_rows(item)):
                self._store_row(item, row, rounded[index, None])

        def store_split() -> None:
            for index, row in enumerate(self._own_rows(item)):
                self._store_partial_row(item, row, by_rows(self.o)[index, None])

        if self.cta.plan.dealing.combines:
            either(cute.arch.make_warp_uniform(item.partial) < 0, store_whole, store_split)
        else:
            store_whole()
        self.cta.ring.release(work_index)


def _next_item(consumer: PrefillConsumer, index: Int32) -> tuple[Int32, Boolean]:
    """Waits for an item. Gives its number of KV tiles, and whether this warpgroup has a row of it."""
    ring = consumer.cta.ring
    return ring.wait(index), ring.has_row(index, consumer.offset)


def _sit_out(consumer: PrefillConsumer, index: Int32, first_step: Int32, kv_tiles: Int32) -> None:
    """Passes on the stages and the ping-pong slots of an item in which this warpgroup has no row."""

    def pass_on(step: Int32) -> None:
        consumer.pass_pingpong_slot()
        consumer.pass_stages(step)

    consumer.q_pipeline.consumer_wait(index)
    consumer.q_pipeline.consumer_release(index)
    consumer.cta.ring.release(index)
    for_each(first_step, first_step + kv_tiles, pass_on)


@cute.jit
def _run_while_live(consumer: cutlass.Constexpr, index: Int32, step: Int32) -> tuple[Int32, Int32]:
    """Runs the main loop from item `index` until one has no row for this warpgroup. Returns that one and its step."""
    ranges = steps.prologue(consumer, index, step)
    step += 1
    first_pv_step = step
    live = Boolean(True)
    while live:
        step = mainloop.later_steps(consumer, index, ranges, step, first_pv_step)
        index += 1
        _, live = _next_item(consumer, index)
        if live:
            ranges = steps.next_work_tile(consumer, index, step, step != first_pv_step)
            step += 1
            first_pv_step = step
    steps.finish(consumer, index - 1, step, step != first_pv_step, idle=False)
    return index, step


@cute.jit
def run_consumer(cta: PrefillCta, warpgroup: Int32) -> None:
    consumer = PrefillConsumer(cta, warpgroup)
    mainloop.start_pingpong(consumer)
    index = step = Int32(0)
    kv_tiles, live = _next_item(consumer, index)
    while kv_tiles > 0:
        if live:
            index, step = _run_while_live(consumer, index, step)
        else:
            _sit_out(consumer, index, step, kv_tiles)
            index, step = index + 1, step + kv_tiles
        kv_tiles, live = _next_item(consumer, index)
    mainloop.end_pingpong(consumer)
