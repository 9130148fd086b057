"""The planner: one warp that reads the lengths, chooses each sequence's splits, and numbers the work items.

The splits depend only on the lengths and on the number of SMs, so a call gives the same bits on every run.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from fmhatune_kernels.device.cache import Sequence, select
from fmhatune_kernels.device.ptx import LANES, ceil_div
from fmhatune_kernels.device.scheduler import DSL_OPS
from fmhatune_kernels.prefill.batch import kv_range
from fmhatune_kernels.prefill.dealing import LONG_SPLITS, MOST_SPLITS, SHORT_ROWS, Dealing, Load
from fmhatune_kernels.prefill.params import Params
from fmhatune_kernels.prefill.table import COMBINED, COUNTERS, ENTRIES, LONG, SHORT, Entry

_MOST_COUNTED = 2**20  # Beyond so many tiles or steps no choice changes, and products with it stay within 32 bits.


class _Shape(NamedTuple):
    """A sequence's rows, its work tiles for each KV head, and the steps of the longest and the shortest of those."""

    rows: Int32
    tiles: Int32
    longest: Int32
    shortest: Int32

    @property
    def is_long(self) -> Boolean:
        return self.rows > SHORT_ROWS


def _own_sequence(dealing: Dealing, params: Params, first: Int32) -> tuple[Sequence, _Shape]:
    """This lane's sequence among those from `first` on. Past the last it has no queries."""
    sequence = params.batch.sequence(first + cute.arch.lane_idx())
    rows = sequence.queries * params.heads.group
    tiles = ceil_div(rows, dealing.tile_m)
    ends = (Int32(0), cutlass.max(tiles - 1, 0))
    steps = [cutlass.max(kv_range(dealing, params.heads, params.reach, sequence, tile)[1], 1) for tile in ends]
    return sequence, _Shape(rows, tiles, cutlass.max(*steps), cutlass.min(*steps))


def _over_lanes(combine: Callable[[Any, Any], Any], value: Any) -> Any:
    for bit in range(LANES.bit_length() - 1):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
    return value


def _number(count: Int32, total: Int32) -> tuple[Int32, Int32]:
    """Gives each lane `count` numbers from `total` on. Returns the lane's first, and the new total."""
    end = count
    for bit in range(LANES.bit_length() - 1):
        source = cute.arch.lane_idx() - (1 << bit)
        end += select(source >= 0, cute.arch.shuffle_sync(end, source & (LANES - 1)), 0)
    return total + end - count, total + cute.arch.shuffle_sync(end, LANES - 1)


@cute.jit
def _measure(dealing: cutlass.Constexpr, params: Params) -> Load:
    all_steps = long_steps = Float32(0)
    long_tiles, longest, shortest = Int32(0), Int32(1), Int32(_MOST_COUNTED)
    for first in cutlass.range(0, params.batch.sequences, LANES, unroll=1):
        _, shape = _own_sequence(dealing, params, first)
        tiles = shape.tiles * params.heads.kv_heads
        steps = Float32(tiles) * Float32(shape.longest + shape.shortest) * 0.5
        all_steps += steps
        if shape.is_long:
            long_steps += steps
            long_tiles = cutlass.min(long_tiles + tiles, _MOST_COUNTED)
            longest = cutlass.max(longest, shape.longest)
            shortest = cutlass.min(shortest, shape.shortest)
    return Load(
        all_steps=_over_lanes(operator.add, all_steps),
        long_steps=_over_lanes(operator.add, long_steps),
        long_tiles=_over_lanes(operator.add, long_tiles),
        longest=Float32(_over_lanes(cutlass.max, longest)),
        shortest=Float32(_over_lanes(cutlass.min, shortest)),
    )


def _split_steps(dealing: Dealing, load: Load, ctas: Int32) -> tuple[Int32, Int32]:
    """The most steps of an item of a short sequence, and of a long one. Each lane tries one number of splits."""
    splits = cute.arch.lane_idx() + 1
    allowed = dealing.has_room(load, splits, ctas) | (splits == 1)
    steps = Float32(cutlass.select_(allowed, dealing.launch_steps(load, splits, ctas, DSL_OPS), Float32(Float32.inf)))
    best = _over_lanes(cutlass.min, select(steps == _over_lanes(cute.arch.fmin, steps), splits, LONG_SPLITS))
    short = Int32(cute.arch.fmin(dealing.short_split_steps(load, ctas), Float32(_MOST_COUNTED))) + 1
    long = ceil_div(Int32(load.longest), best)
    return cutlass.max(short, dealing.least_split_steps), cutlass.max(long, dealing.least_split_steps)


def _wanted_splits(dealing: Dealing, shape: _Shape, split_steps: Any) -> Int32:
    if dealing.splits:
        return Int32(dealing.splits)
    short, long = split_steps
    return cutlass.min(ceil_div(shape.longest, select(shape.is_long, long, short)), MOST_SPLITS)


def _take_room(params: Params, rows: Int32, splits: Int32, taken: Int32) -> tuple[Int32, Int32, Int32]:
    """Finds room in the workspace for each lane's splits of so many `rows`. One that finds none is not split.

    Returns its splits, its first row there, and the rows that are now taken.
    """
    room = params.partial_stats.shape[0]
    fits_alone = (splits > 1) & (rows <= room // splits)
    needed = select(fits_alone, rows * splits, 0)
    first, taken = _number(needed, taken)
    return select(fits_alone & (first + needed <= room), splits, 1), first, cutlass.min(taken, room)


@cute.jit
def plan_work(dealing: cutlass.Constexpr, params: Params) -> None:
    """Fills the table. Lengths that contradict one another may name more sequences than it holds, and lose those."""
    table, kv_heads = params.table, params.heads.kv_heads
    split_steps = None
    if const_expr(not dealing.splits):
        split_steps = _split_steps(dealing, _measure(dealing, params), params.ctas)
    entries = short_items = long_items = combined_rows = partial_rows = Int32(0)
    for first in cutlass.range(0, params.batch.sequences, LANES, unroll=1):
        sequence, shape = _own_sequence(dealing, params, first)
        index, entries = _number(Int32(shape.rows > 0), entries)
        listed = (shape.rows > 0) & (index < table.entries.shape[0])
        rows = select(listed, shape.rows * kv_heads, 0)
        wanted = _wanted_splits(dealing, shape, split_steps)
        splits, first_partial, partial_rows = _take_room(params, rows, wanted, partial_rows)
        items = select(listed, shape.tiles * kv_heads * splits, 0)
        first_short, short_items = _number(select(shape.is_long, 0, items), short_items)
        first_long, long_items = _number(select(shape.is_long, items, 0), long_items)
        first_combined, combined_rows = _number(select(splits > 1, rows, 0), combined_rows)
        if listed:
            _write(params, index, Entry(first_short, first_long, first_combined, first_partial, splits, sequence))
    header = table.header
    if cute.arch.lane_idx() == 0:
        header[SHORT] = short_items
        header[LONG] = long_items
        header[COMBINED] = combined_rows
        header[ENTRIES] = cutlass.min(entries, table.entries.shape[0])
        header[COUNTERS + SHORT] = Int32(0)
        header[COUNTERS + LONG] = Int32(0)


def _write(params: Params, index: Int32, entry: Entry) -> None:
    """Within a traced `if`, the DSL would take a method call on the table for a change of the table."""
    params.table.write(index, entry)
