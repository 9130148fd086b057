"""The main loop of a consumer warpgroup: over its work tiles, their KV tiles, and the steps that it sits out."""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from fmhatune_kernels.device.branches import for_each, when
from fmhatune_kernels.sm90.consumer import Consumer
from fmhatune_kernels.sm90.cta import Cta
from fmhatune_kernels.sm90.shares import NO_MORE
from fmhatune_kernels.sm90.steps import Ranges, finish, later_step, next_work_tile, prologue


def start_pingpong(consumer: Consumer) -> None:
    when(consumer.warpgroup == consumer.plan.warpgroups - 1, consumer.pingpong_arrive)


def end_pingpong(consumer: Consumer) -> None:
    """The last warpgroup has handed on one more ping-pong slot, and no named barrier may be left half full at exit."""
    when(consumer.warpgroup == 0, consumer.pingpong_wait)


@cute.jit
def later_steps(consumer: Consumer, work_index: Int32, ranges: Ranges, step: Int32, first_pv_step: Int32) -> Int32:
    """Takes a work tile's steps after its first, from `step` on, and returns the number of the next.

    KV tiles come last to first: those on the diagonal, then the unmasked ones, then those at the window's left edge.
    The PV GEMM that `first_pv_step` issues overwrites O.
    """
    spec = consumer.plan.spec
    remaining, unmasked_end, unmasked_begin = ranges
    if const_expr(spec.causal or spec.window):
        for done in cutlass.range(remaining - unmasked_end, unroll=1):
            later_step(consumer, work_index, step, remaining - 1 - done, step != first_pv_step, masked=True)
            step += 1
    for done in cutlass.range(unmasked_end - unmasked_begin, unroll=1):
        later_step(consumer, work_index, step, unmasked_end - 1 - done, step != first_pv_step, masked=False)
        step += 1
    if const_expr(spec.window):
        for done in cutlass.range(unmasked_begin, unroll=1):
            later_step(consumer, work_index, step, unmasked_begin - 1 - done, step != first_pv_step, masked=True)
            step += 1
    return step


def _before_work_tile(consumer: Consumer, work_index: Int32) -> tuple[Int32, Boolean]:
    """How many steps the warpgroup sits out before a work tile, and whether the CTA has that work tile."""
    share = consumer.share(work_index)
    idle_steps = cute.arch.make_warp_uniform(share.idle_steps) if consumer.plan.sits_out else Int32(0)
    return idle_steps, cute.arch.vote_any_sync(share.keys != NO_MORE) if consumer.plan.persistent else Boolean(False)


def _sit_out(consumer: Consumer, step: Int32, idle_steps: Int32, first_slot: Int32) -> Int32:
    """Passes on the stages of so many steps, and their ping-pong slots from `first_slot` on. Returns the next step."""

    def pass_on(idle_step: Int32) -> None:
        when(idle_step >= first_slot, consumer.pass_pingpong_slot)
        consumer.pass_stages(idle_step)

    for_each(step, step + idle_steps, pass_on)
    return step + idle_steps


@cute.jit
def _run_until_idle(consumer: cutlass.Constexpr, work_index: Int32, step: Int32) -> tuple[Int32, Int32, Boolean]:
    """Runs work tiles until the warpgroup has steps to sit out, and sits them out.

    Returns the next work index and step, and whether the CTA has that work tile.
    """
    ranges = prologue(consumer, work_index, step)
    step += 1
    first_pv_step, idle_steps, more, busy = step, Int32(0), Boolean(True), Boolean(True)
    while busy:
        idle_steps, more = _before_work_tile(consumer, work_index + 1)
        step = later_steps(consumer, work_index, ranges, step, first_pv_step)
        work_index += 1
        busy = more & (idle_steps == 0)
        if const_expr(consumer.plan.persistent):  # noqa: SIM102
            if busy:
                ranges = next_work_tile(consumer, work_index, step, step != first_pv_step)
                step += 1
                first_pv_step = step
    finish(consumer, work_index - 1, step, step != first_pv_step, idle_steps > 0)
    return work_index, _sit_out(consumer, step, idle_steps, first_slot=step + 1), more


@cute.jit
def run_consumer(cta: Cta, warpgroup: Int32) -> None:
    """Runs a consumer warpgroup over all of its CTA's work tiles."""
    consumer = Consumer(cta, warpgroup, cta.params.headroom)
    work_index = Int32(0)
    start_pingpong(consumer)
    consumer.q_pipeline.consumer_wait(work_index)
    idle_steps, _ = _before_work_tile(consumer, work_index)
    step, more = _sit_out(consumer, Int32(0), idle_steps, first_slot=Int32(0)), Boolean(True)
    if const_expr(cta.plan.persistent and cta.plan.sits_out):
        while more:
            work_index, step, more = _run_until_idle(consumer, work_index, step)
    else:
        _run_until_idle(consumer, work_index, step)
    end_pingpong(consumer)
