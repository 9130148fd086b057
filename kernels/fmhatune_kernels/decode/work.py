"""How the decode kernel deals its work, from the lengths on the device.

A work tile is `tile_m` rows of one sequence and KV head, where row r is query r // group of head r % group. It costs
one unit to begin, and one for each KV tile. The work tiles of all sequences are laid end to end, and cut into equal
*shares*. Each share has a CTA for every KV head, so CTAs that run side by side read neighbouring bytes. A *split* is
the part of a work tile that falls in one share. The idea is that of Stream-K.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from fmhatune_kernels.decode.plan import Plan
from fmhatune_kernels.device.cache import Cache, Divisor, Sequence, clamp
from fmhatune_kernels.device.ptx import LANES, ceil_div, divide
from fmhatune_kernels.device.scaling import Scaling


class Params(NamedTuple):
    """The arguments of the decode kernel's launches. Those of a feature that it lacks are None."""

    cache: Cache
    q: cute.Tensor
    o: cute.Tensor
    lse: cute.Tensor
    store_lse: Int32
    scaling: Scaling
    left: Int32
    right: Int32
    group: Divisor
    shares: Int32
    partials: cute.Tensor
    counters: Any
    sinks: Any
    k_scale: Any
    v_scale: Any


class Split(NamedTuple):
    """The keys from `first_key` up to `end_key` of a work tile. It is number `index` of the tile's `count` splits."""

    sequence: Sequence
    first_row: Int32
    rows: Int32
    first_key: Int32
    end_key: Int32
    index: Int32
    count: Int32


def tiles_and_cost(plan: Plan, params: Params, queries: Int32, keys: Int32) -> tuple[Int32, Int32]:
    """How many work tiles a sequence has for each KV head, and what the widest of them can cost."""
    config = plan.config
    widest = cutlass.min(keys, cutlass.min(queries, config.tile_m) + params.left + params.right)
    return ceil_div(queries * params.group.value, config.tile_m), 1 + ceil_div(widest, config.tile_n)


def share_size(plan: Plan, params: Params, total: Int64) -> Int64:
    least = max(plan.config.split_keys // plan.config.tile_n, 1)
    return cutlass.max(ceil_div(total, params.shares), Int64(least))


def _running_sum(value: Int64) -> Int64:
    """The sum over the lanes up to and with this one."""
    for distance in (1, 2, 4, 8, 16):
        before = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value = value + Int64(cutlass.select_(cute.arch.lane_idx() >= distance, Int64(before), Int64(0)))
    return value


@dataclass(frozen=True)
class Work:
    """One CTA's work. Every warp works it out for itself. `space` is how lengths are loaded, as PTX spells it."""

    plan: Plan
    params: Params
    space: str = "global"

    @property
    def kv_heads(self) -> Int32:
        return Int32(self.params.cache.k.shape[2])

    @property
    def kv_head(self) -> Int32:
        return cute.arch.block_idx()[0]

    @property
    def share(self) -> Int32:
        return cute.arch.block_idx()[1]

    def sequence(self, index: Int32) -> tuple[Sequence, Int32, Int32]:
        """A sequence, with its `tiles_and_cost`."""
        sequence = self.params.cache.sequence(index, self.space)
        return sequence, *tiles_and_cost(self.plan, self.params, sequence.queries, sequence.keys)

    def cost_of(self, index: Int32) -> Int64:
        _, tiles, cost = self.sequence(index)
        return Int64(tiles) * Int64(cost)

    def visible_keys(self, sequence: Sequence, row: Int32) -> tuple[Int32, Int32]:
        """The first key that a row sees, and one past the last."""
        faced = self.params.group.divmod(row)[0] + sequence.keys - sequence.queries
        first = clamp(faced - self.params.left, 0, sequence.keys)
        return first, clamp(faced + self.params.right + 1, first, sequence.keys)

    def split(self, sequence: Sequence, tile: Int32, units: tuple[Int32, Int32], index: Int32, count: Int32) -> Split:
        """The split that has this range of a work tile's units. Unit 0 has no keys."""
        config = self.plan.config
        first_row = tile * config.tile_m
        rows = cutlass.min(sequence.queries * self.params.group.value - first_row, config.tile_m)
        origin, _ = self.visible_keys(sequence, first_row)
        _, end = self.visible_keys(sequence, first_row + rows - 1)
        first_key, end_key = (cutlass.min(origin + cutlass.max(unit - 1, 0) * config.tile_n, end) for unit in units)
        return Split(sequence, first_row, rows, first_key, end_key, index, count)

    def steps(self, split: Split) -> Int32:
        return ceil_div(split.end_key - split.first_key, self.plan.config.tile_n)

    def for_each_split(self, action: Callable[[Split], None]) -> None:
        _for_each_split(self, action, False)

    def with_first_split(self, action: Callable[[Split], None]) -> None:
        _for_each_split(self, action, True)


def _passed(ends: Int64, position: Int64) -> tuple[Int32, Int64]:
    """How many lanes have `ends` at or before the position, and how far the position is past the last of those."""
    lanes = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ends <= position)))
    last_end = Int64(cute.arch.shuffle_sync(ends, cutlass.max(lanes - 1, 0)))
    return lanes, position - Int64(cutlass.select_(lanes > 0, last_end, Int64(0)))


@cute.jit
def _locate_share(work: cutlass.Constexpr) -> tuple[Int64, Int32, Int64]:
    """The size of a share, the sequence in which this one begins, and that sequence's units before it.

    Each lane first adds up a run of sequences. Then the warp searches the run in which the share begins.
    """
    sequences, lane = work.params.cache.sequences, cute.arch.lane_idx()
    run, run_cost = ceil_div(sequences, LANES), Int64(0)
    for ahead in cutlass.range(run, unroll=1):
        run_cost += work.cost_of(lane * run + ahead)
    ends = _running_sum(run_cost)
    size = share_size(work.plan, work.params, Int64(cute.arch.shuffle_sync(ends, LANES - 1)))
    passed, before = _passed(ends, size * Int64(work.share))
    index, searching = passed * run, run > 1
    while searching & (index < sequences):
        passed, before = _passed(_running_sum(work.cost_of(index + lane)), before)
        index, searching = index + passed, passed == LANES
    return size, index, before


@cute.jit
def _for_each_split(work: cutlass.Constexpr, action: cutlass.Constexpr, only_first: cutlass.Constexpr) -> None:
    size, index, before = _locate_share(work)
    left = size
    while (left > 0) & (index < work.params.cache.sequences):
        sequence, tiles, cost = work.sequence(index)
        tile = Int32(0)
        if before >= Int64(cost):
            tile = Int32(divide(before, cost))
        first_unit = Int32(before - Int64(tile) * Int64(cost))
        taken = Int32(0)
        if tile < tiles:
            taken = Int32(cutlass.min(Int64(cost - first_unit), left))
            # A share that is longer than a work tile counts as just as long, so this needs only 32 bits.
            span = Int32(cutlass.min(size, Int64(cost)))
            earlier, later = ceil_div(first_unit, span), ceil_div(cost - first_unit - taken, span)
            action(work.split(sequence, tile, (first_unit, first_unit + taken), earlier, earlier + 1 + later))
        left = Int64(0) if cutlass.const_expr(only_first) else left - Int64(taken)
        before += Int64(taken)
        if before >= Int64(tiles) * Int64(cost):
            index, before = index + 1, Int64(0)
