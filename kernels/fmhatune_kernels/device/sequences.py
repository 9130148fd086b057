"""Where a sequence's rows lie: in a batch of equal lengths, or packed end to end with those of other lengths."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

_LANES = 32


class Coord(NamedTuple):
    """The place of a row of Q, K, V or O. `row` counts from the start of sequence number `batch`."""

    row: Int32
    head: Int32
    batch: Int32


class Sequences(NamedTuple):
    """The sequences of the queries or of the keys.

    `rows` is the tensor's second size. `starts` is a packed batch's `cu_seqlens`, and None for any other batch.
    """

    rows: Int32
    starts: Any

    def start(self, batch: Int32) -> Int32:
        """A packed sequence's first row. It is clamped, since the host cannot check `starts` without a sync."""
        return cutlass.min(cutlass.max(self.starts[batch], 0), self.rows)

    def length(self, batch: Int32) -> Int32:
        return self.rows if self.starts is None else cutlass.max(self.start(batch + 1) - self.start(batch), 0)

    def in_tensor(self, at: Coord) -> tuple[Coord, Int32]:
        """A row's indices in the caller's tensor, and the row of that tensor at which its sequence ends."""
        if self.starts is None:
            return at, self.rows
        start = self.start(at.batch)
        return Coord(start + at.row, at.head, Int32(0)), start + self.length(at.batch)

    def for_tma_load(self, at: Coord) -> Coord:
        """A row's coordinates for a TMA load. In a packed batch such a load runs on into the next sequence."""
        return self.in_tensor(at)[0]

    def for_tma_store(self, at: Coord) -> Coord:
        """A row's coordinates for a TMA store, which in a packed batch goes through a clipped `tma_view`."""
        if self.starts is None:
            return at
        length = self.length(at.batch)
        return Coord(self.rows - length + at.row, at.head, self.start(at.batch) + length)


def _first_packed_tile(queries: Sequences, batch: Int32, tile_m: int) -> Int32:
    return Int32(Uint32(queries.start(batch)) // tile_m) + batch


def packed_tile_count(queries: Sequences, tile_m: int) -> Int32:
    """How many work tiles one head of a packed batch has, counting the empty ones.

    The tiles of sequence `b` are numbered from `start(b) // tile_m + b`. That may leave one empty tile after each
    sequence, but it needs no prefix sum over the sequences' tile counts, and so no launch of its own.
    """
    return queries.rows // tile_m + queries.starts.shape[0] - 1


@cute.jit
def find_packed_tile(queries: Sequences, tile: Int32, tile_m: cutlass.Constexpr) -> tuple[Int32, Int32]:
    """The first row and the sequence of a packed batch's work tile. A warp searches, each lane trying one sequence."""
    low, width = Int32(0), Int32(queries.starts.shape[0] - 1)
    while width > 1:
        stride = Int32(Uint32(width + _LANES - 1) // _LANES)
        ahead = cute.arch.lane_idx() * stride
        begun = _first_packed_tile(queries, low + cutlass.min(ahead, width), tile_m) <= tile
        lanes_begun = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(begun & (ahead < width))))
        skipped = cutlass.max(lanes_begun - 1, 0) * stride
        low, width = low + skipped, cutlass.min(stride, width - skipped)
    index = tile - _first_packed_tile(queries, low, tile_m)
    return Int32(cutlass.select_(index < 0, queries.rows, index * tile_m)), low
