"""The softmax warps' loop over the steps of each work tile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm100 import correction, epilogue
from fmhatune_kernels.sm100.cta import Cta, Thread
from fmhatune_kernels.sm100.online_softmax import RowSoftmax
from fmhatune_kernels.sm100.plan import ROWS, Plan
from fmhatune_kernels.sm100.softmax_step import Row, SoftmaxStep
from fmhatune_kernels.sm100.work_tiles import Loop, WorkTile


def _start_row(cta: Cta, thread: Thread, work: Coord, q_stage: Any) -> Row:
    mask = cta.mask(work)
    query = cta.q_stage_start(work, q_stage).row + thread.row
    softmax = RowSoftmax.create(cta.plan, cta.params.scaling.scale_log2)
    return Row(q_stage, softmax, mask.key_end(query), mask.key_begin(query) if cta.plan.spec.window else None)


def finish_row(cta: Cta, thread: Thread, work: WorkTile, row: Row) -> None:
    sink = cta.params.sinks[work.at.head] if cta.plan.spec.sinks else None
    o_scale, lse = row.softmax.finalize(sink)
    if cta.plan.has_correction:
        correction.send_scale(cta, thread, row.q_stage, correction.final_item(cta, work), o_scale)
    else:
        epilogue.store_o(cta, thread, work.at, row.q_stage, correction.final_item(cta, work), o_scale)
    epilogue.store_lse(cta, thread, work.at, row.q_stage, lse)


def _own_q_stages(plan: Plan, thread: Thread) -> list[Any]:
    """The Q stages of this thread's warpgroup: one each if there are two warpgroups, or else all of them."""
    return [thread.warpgroup] if plan.softmax_warpgroups > 1 else list(range(plan.q_stages))


def _masked_step(cta: Cta, thread: Thread, rows: list[Row], work: WorkTile, done: Int32) -> None:
    first_key = (work.steps - 1 - done) * cta.plan.config.tile_n
    for row in rows:
        SoftmaxStep(cta, thread, row, work.first_step + done, first_key).run(first=done == 0)


def _unmasked_step(cta: Cta, thread: Thread, rows: list[Row], number: Int32) -> None:
    for row in rows:
        SoftmaxStep(cta, thread, row, number).run(first=Boolean(False))


def _unmasked_steps(cta: Cta, work: WorkTile, rows: list[Row]) -> tuple[Int32, Int32]:
    """Where a work tile's unmasked steps start and end. Its first step is never one of them."""
    mask = cta.mask(work.at)
    first_start = cta.q_stage_start(work.at, rows[0].q_stage).row
    last_start = cta.q_stage_start(work.at, rows[-1].q_stage).row
    unmasked_end = cutlass.min(mask.unmasked_end(first_start), work.steps - 1)
    unmasked_begin = 0
    if cta.plan.spec.window:
        unmasked_begin = cutlass.min(mask.unmasked_begin(last_start + ROWS - 1), unmasked_end)
    return work.steps - unmasked_end, work.steps - unmasked_begin


@cute.jit
def _run_work_tile(cta: Cta, thread: Thread, finish: cutlass.Constexpr, work: WorkTile) -> None:
    """KV tiles come last to first: those on the diagonal, the unmasked ones, and those at the window's left edge."""
    rows = [_start_row(cta, thread, work.at, q_stage) for q_stage in _own_q_stages(cta.plan, thread)]
    start, end = _unmasked_steps(cta, work, rows)
    for done in cutlass.range(start, unroll=1):
        _masked_step(cta, thread, rows, work, done)
    for number in cutlass.range(work.first_step + start, work.first_step + end, unroll=1):
        _unmasked_step(cta, thread, rows, number)
    if const_expr(cta.plan.spec.window):
        for done in cutlass.range(end, work.steps, unroll=1):
            _masked_step(cta, thread, rows, work, done)
    for index in cutlass.range_constexpr(len(rows)):
        finish(cta, thread, work, rows[index])


def run_softmax_warps(cta: Cta, thread: Thread, loop: Loop, finish: Callable[..., None] = finish_row) -> None:
    """`finish` gets each row after its work tile's last step."""
    plan = cta.plan
    if plan.staggered:
        when(thread.warpgroup == 1, lambda: cta.pipeline("stagger").consumer_wait(Int32(0)))
    _, steps = loop(partial(_run_work_tile, cta, thread, finish))
    if plan.releases_p:
        for q_stage in _own_q_stages(plan, thread):
            for part in range(len(plan.p_parts)):
                cta.p_pipeline(q_stage, part).producer_tail(steps)
