"""The softmax warps. Each thread reads its row of S from tensor memory, and writes its row of P."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm100 import correction, epilogue, row_copy
from fmhatune_kernels.sm100.cta import Cta, Thread
from fmhatune_kernels.sm100.gemm import as_matrix
from fmhatune_kernels.sm100.online_softmax import RowSoftmax, apply_mask, maximum
from fmhatune_kernels.sm100.pipeline import fence_smem_for_gemm
from fmhatune_kernels.sm100.plan import CHUNK, ROWS, Plan


class _Row(NamedTuple):
    """A thread's row of one Q stage, with the keys that it sees. `key_begin` is None with no window."""

    q_stage: Any
    softmax: RowSoftmax
    key_end: Int32
    key_begin: Any


class _Step(NamedTuple):
    number: Int32  # among all of this CTA's steps
    first_key: Int32  # of the KV tile; only a masked step needs it
    masked: bool
    first: Boolean | bool  # whether it is the first of its work tile


def _chunk_groups(plan: Plan) -> list[range]:
    """The chunks of a row of S, in groups that fit a thread's registers."""
    chunks = plan.config.tile_n // CHUNK
    held = plan.held_columns // CHUNK
    return [range(first, min(first + held, chunks)) for first in range(0, chunks, held)]


def _load_s(cta: Cta, thread: Thread, row: _Row, step: _Step, chunks: range) -> list[cute.Tensor]:
    """Loads some chunks of this thread's row of S, and caps and masks them."""
    s = as_matrix(cta.s(row.q_stage, step.number))
    scores = [row_copy.load_tmem(s, thread.warp, chunk, CHUNK) for chunk in chunks]
    row_copy.wait_for_tmem_loads()
    for chunk, values in zip(chunks, scores, strict=True):
        cta.params.scaling.apply_softcap(values)
        if step.masked:
            first_key = step.first_key + chunk * CHUNK
            end = row.key_end - first_key
            begin = None if row.key_begin is None else row.key_begin - first_key
            apply_mask(values, begin, end)
    return scores


def _store_p(cta: Cta, thread: Thread, row: _Row, step: _Step, chunk: int, values: cute.Tensor) -> None:
    plan, p = cta.plan, as_matrix(cta.p(row.q_stage, step.number))
    rounded = row_copy.converted(values, p.element_type)
    if chunk == 0 and not plan.p_in_s:
        cta.pipeline("P", row.q_stage).producer_acquire(step.number)
    if plan.p_in_tmem:
        row_copy.store_tmem(p, thread.warp, chunk, rounded)
    else:
        row_copy.store_smem(p, thread.row, chunk, rounded)


def _commit_p(cta: Cta, row: _Row, step: _Step) -> None:
    if cta.plan.p_in_tmem:
        row_copy.wait_for_tmem_stores()
    else:
        fence_smem_for_gemm(cta.plan.ctas)
    cta.pipeline("P", row.q_stage).producer_commit(step.number)


@cute.jit
def _correct_o(cta: Cta, thread: Thread, q_stage: Any, step: Int32, first: Any, acc_scale: Float32) -> None:
    """Has `acc_scale` applied to O as the previous step left it. At a work tile's first step there is no O yet."""
    if not first:
        if const_expr(cta.plan.has_correction):
            correction.send_scale(cta, thread, q_stage, step - 1, acc_scale)
        else:
            correction.rescale_o(cta, thread, q_stage, step - 1, acc_scale)


def _softmax_step(cta: Cta, thread: Thread, row: _Row, step: _Step) -> None:
    """Turns one row of S into P. The maximum must come first, so what does not fit the registers is loaded twice."""
    plan, groups = cta.plan, _chunk_groups(cta.plan)
    s_pipeline = cta.pipeline("S", row.q_stage)

    def load_for_p(chunks: range) -> list[cute.Tensor]:
        scores = _load_s(cta, thread, row, step, chunks)
        if chunks is groups[-1] and not plan.p_in_s:
            s_pipeline.consumer_release(step.number)
        return scores

    s_pipeline.consumer_wait(step.number)
    later_maxima = [maximum(_load_s(cta, thread, row, step, chunks)) for chunks in groups[1:]]
    scores = load_for_p(groups[0])
    acc_scale = row.softmax.update_row_max(maximum(scores, *later_maxima))
    # A correction warpgroup gets the factor at once, and rescales O meanwhile. A softmax warp does that after P.
    if plan.has_correction:
        _correct_o(cta, thread, row.q_stage, step.number, step.first, acc_scale)
    for chunks in groups:
        if chunks is not groups[0]:
            scores = load_for_p(chunks)
        for chunk, values in zip(chunks, scores, strict=True):
            row.softmax.exponentiate(values, chunk, acc_scale)
            _store_p(cta, thread, row, step, chunk, values)
    _commit_p(cta, row, step)
    if not plan.has_correction:
        _correct_o(cta, thread, row.q_stage, step.number, step.first, acc_scale)


def _start_row(cta: Cta, thread: Thread, work: Coord, q_stage: Any) -> _Row:
    mask = cta.mask(work)
    query = cta.q_stage_start(work, q_stage).row + thread.row
    softmax = RowSoftmax.create(cta.plan, cta.params.scaling.scale_log2)
    return _Row(q_stage, softmax, mask.key_end(query), mask.key_begin(query) if cta.plan.spec.window else None)


def _finish_row(cta: Cta, thread: Thread, work: Coord, row: _Row, last_step: Int32) -> None:
    sink = cta.params.sinks[work.head] if cta.plan.spec.sinks else None
    o_scale, lse = row.softmax.finalize(sink)
    if cta.plan.has_correction:
        correction.send_scale(cta, thread, row.q_stage, last_step, o_scale)
    else:
        epilogue.store_o(cta, thread, work, row.q_stage, last_step, o_scale)
    epilogue.store_lse(cta, thread, work, row.q_stage, lse)


def _own_q_stages(plan: Plan, thread: Thread) -> list[Any]:
    """The Q stages of this thread's warpgroup: one each if there are two warpgroups, or else all of them."""
    return [thread.warpgroup] if plan.softmax_warpgroups > 1 else list(range(plan.q_stages))


def _step_all_rows(cta: Cta, thread: Thread, rows: list[_Row], step: _Step) -> None:
    for row in rows:
        _softmax_step(cta, thread, row, step)


def _kv_tile_ranges(cta: Cta, work: Coord, rows: list[_Row]) -> tuple[Int32, Int32, Int32 | int]:
    """A work tile's number of KV tiles, and the end and the start of the unmasked ones. The last is always masked."""
    mask = cta.mask(work)
    first_start = cta.q_stage_start(work, rows[0].q_stage).row
    last_start = cta.q_stage_start(work, rows[-1].q_stage).row
    unmasked_end = cutlass.min(mask.unmasked_end(first_start), mask.kv_tiles - 1)
    unmasked_begin = 0
    if cta.plan.spec.window:
        unmasked_begin = cutlass.min(mask.unmasked_begin(last_start + ROWS - 1), unmasked_end)
    return mask.kv_tiles, unmasked_end, unmasked_begin


@cute.jit
def _run_work_tile(cta: Cta, thread: Thread, work: Coord, first_step: Int32) -> Int32:
    """Runs the softmax of one work tile, and returns its number of steps.

    KV tiles come last to first: those on the diagonal, then the unmasked ones, then those at the window's left edge.
    """
    tile_n = cta.plan.config.tile_n
    rows = [_start_row(cta, thread, work, q_stage) for q_stage in _own_q_stages(cta.plan, thread)]
    kv_tiles, unmasked_end, unmasked_begin = _kv_tile_ranges(cta, work, rows)
    for done in cutlass.range(kv_tiles - unmasked_end, unroll=1):
        _step_all_rows(cta, thread, rows, _Step(first_step + done, (kv_tiles - 1 - done) * tile_n, True, done == 0))
    for number in cutlass.range(first_step + kv_tiles - unmasked_end, first_step + kv_tiles - unmasked_begin, unroll=1):
        _step_all_rows(cta, thread, rows, _Step(number, Int32(0), False, False))
    if const_expr(cta.plan.spec.window):
        for done in cutlass.range(kv_tiles - unmasked_begin, kv_tiles, unroll=1):
            _step_all_rows(cta, thread, rows, _Step(first_step + done, (kv_tiles - 1 - done) * tile_n, True, False))
    for index in cutlass.range_constexpr(len(rows)):
        _finish_row(cta, thread, work, rows[index], first_step + kv_tiles - 1)
    return kv_tiles


def _p_producer_tail(cta: Cta, thread: Thread, steps: Int32) -> None:
    if not cta.plan.p_in_s:
        for q_stage in _own_q_stages(cta.plan, thread):
            cta.pipeline("P", q_stage).producer_tail(steps)


@cute.jit
def run_softmax_warps(cta: Cta, thread: Thread) -> None:
    steps = Int32(0)
    for work_index in cutlass.range(cta.scheduler.work_count(), unroll=1):
        steps += _run_work_tile(cta, thread, cta.scheduler.work_tile(work_index), steps)
    _p_producer_tail(cta, thread, steps)
