"""The softmax warps: a thread reads its row of S, and writes its row of P."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.sm100 import correction, epilogue, rows, weights
from fmhatune_kernels.sm100.channel import fence_shared_for_products
from fmhatune_kernels.sm100.layouts import as_matrix
from fmhatune_kernels.sm100.plan import CHUNK, ROWS, Plan
from fmhatune_kernels.sm100.storage import Block, Seat


class _Task(NamedTuple):
    """A thread's row of one tile."""

    tile: Any
    row: weights.Row
    visible: Int32  # where the row's keys end
    passed: Any  # where they start, in a window


class _Step(NamedTuple):
    number: Int32  # among all of this block's steps
    first_key: Int32
    masked: bool
    first: Boolean | bool  # of its tile


def _passes(plan: Plan) -> list[range]:
    """The row's chunks, in groups that fit a thread's registers."""
    chunks, held = plan.config.tile_n // CHUNK, plan.held_columns // CHUNK
    return [range(first, min(first + held, chunks)) for first in range(0, chunks, held)]


def _read_scores(block: Block, seat: Seat, task: _Task, step: _Step, chunks: range) -> list[cute.Tensor]:
    matrix = as_matrix(block.s(task.tile, step.number))
    scores = [rows.load(matrix, seat.warp, chunk, CHUNK) for chunk in chunks]
    rows.await_loads()
    for chunk, values in zip(chunks, scores, strict=True):
        block.arguments.scaling.cap(values)
        if step.masked:
            first = step.first_key + chunk * CHUNK
            weights.hide(values, task.visible - first, None if task.passed is None else task.passed - first)
    return scores


def _write_weights(block: Block, seat: Seat, task: _Task, step: _Step, chunk: int, values: cute.Tensor) -> None:
    plan, p = block.plan, as_matrix(block.p(task.tile, step.number))
    rounded = rows.narrow(values, p.element_type)
    if chunk == 0 and not plan.p_in_s:
        block.channel("P", task.tile).acquire(step.number)
    if plan.p_in_tmem:
        rows.store(p, seat.warp, chunk, rounded)
    else:
        rows.store_shared(p, seat.row, chunk, rounded)


def _publish_weights(block: Block, task: _Task, step: _Step) -> None:
    if block.plan.p_in_tmem:
        rows.await_stores()
    else:
        fence_shared_for_products(block.plan.ctas)
    block.channel("P", task.tile).publish(step.number)


@cute.jit
def _pass_on(block: Block, seat: Seat, tile: Any, number: Int32, first: Any, factor: Float32) -> None:
    """The factor applies to O as the step before left it. At a tile's first step there is no O yet."""
    if not first:
        if const_expr(block.plan.has_correction):
            correction.send(block, seat, tile, number - 1, factor)
        else:
            correction.rescale(block, seat, tile, number - 1, factor)


def _take_step(block: Block, seat: Seat, task: _Task, step: _Step) -> None:
    """The maximum needs the whole row before any weight. What does not fit the registers is read a second time."""
    plan, passes, channel = block.plan, _passes(block.plan), block.channel("S", task.tile)

    def read(chunks: range, for_good: bool) -> list[cute.Tensor]:
        scores = _read_scores(block, seat, task, step, chunks)
        if for_good and chunks is passes[-1] and not plan.p_in_s:
            channel.release(step.number)
        return scores

    channel.wait(step.number)
    peaks = [weights.maximum(read(chunks, False)) for chunks in passes[1:]]
    scores = read(passes[0], True)
    factor = task.row.follow(weights.maximum(scores, *peaks))
    if plan.has_correction:
        _pass_on(block, seat, task.tile, step.number, step.first, factor)
    for chunks in passes:
        for chunk, values in zip(chunks, scores if chunks is passes[0] else read(chunks, True), strict=True):
            task.row.weigh(values, chunk, factor)
            _write_weights(block, seat, task, step, chunk, values)
    _publish_weights(block, task, step)
    if not plan.has_correction:
        _pass_on(block, seat, task.tile, step.number, step.first, factor)


def _start(block: Block, seat: Seat, work: Tile, tile: Any) -> _Task:
    mask, place = block.mask(work), block.queries(work, tile).row + seat.row
    row = weights.Row.start(block.plan, block.arguments.scaling.to_log2)
    return _Task(tile, row, mask.visible(place), mask.passed(place) if block.plan.spec.window else None)


def _finish(block: Block, seat: Seat, work: Tile, task: _Task, last_step: Int32) -> None:
    inverse, lse = task.row.finish()
    if block.plan.has_correction:
        correction.send(block, seat, task.tile, last_step, inverse)
    else:
        epilogue.store_output(block, seat, work, task.tile, last_step, inverse)
    epilogue.store_lse(block, seat, work, task.tile, lse)


def _own_tiles(plan: Plan, seat: Seat) -> list[Any]:
    return [seat.warpgroup] if plan.softmax_warpgroups > 1 else list(range(plan.tiles))


def _take_steps(block: Block, seat: Seat, tasks: list[_Task], step: _Step) -> None:
    for task in tasks:
        _take_step(block, seat, task, step)


def _span(block: Block, work: Tile, tasks: list[_Task]) -> tuple[Int32, Int32, Int32 | int]:
    """The key blocks. Those from `edge` to just before `clear` need no mask."""
    mask, (first, last) = block.mask(work), (block.queries(work, task.tile).row for task in (tasks[0], tasks[-1]))
    clear = cutlass.min(mask.clear_blocks(first), mask.blocks - 1)
    edge = cutlass.min(mask.edge_blocks(last + ROWS - 1), clear) if block.plan.spec.window else 0
    return mask.blocks, clear, edge


@cute.jit
def _compute_tiles(block: Block, seat: Seat, work: Tile, before: Int32) -> Int32:
    """Key blocks come from the last to the first, so those on the diagonal come first. Gives their number."""
    tile_n = block.plan.config.tile_n
    tasks = [_start(block, seat, work, tile) for tile in _own_tiles(block.plan, seat)]
    blocks, clear, edge = _span(block, work, tasks)
    for done in cutlass.range(blocks - clear, unroll=1):
        _take_steps(block, seat, tasks, _Step(before + done, (blocks - 1 - done) * tile_n, True, done == 0))
    for number in cutlass.range(before + blocks - clear, before + blocks - edge, unroll=1):
        _take_steps(block, seat, tasks, _Step(number, Int32(0), False, False))
    if const_expr(block.plan.spec.window):
        for done in cutlass.range(blocks - edge, blocks, unroll=1):
            _take_steps(block, seat, tasks, _Step(before + done, (blocks - 1 - done) * tile_n, True, False))
    for which in cutlass.range_constexpr(len(tasks)):
        _finish(block, seat, work, tasks[which], before + blocks - 1)
    return blocks


def _drain(block: Block, seat: Seat, steps: Int32) -> None:
    if not block.plan.p_in_s:
        for tile in _own_tiles(block.plan, seat):
            block.channel("P", tile).drain(steps)


@cute.jit
def compute_weights(block: Block, seat: Seat) -> None:
    steps = Int32(0)
    for turn in cutlass.range(block.scheduler.count(), unroll=1):
        steps += _compute_tiles(block, seat, block.scheduler.tile(turn), steps)
    _drain(block, seat, steps)
