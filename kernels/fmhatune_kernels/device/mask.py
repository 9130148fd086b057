"""Which keys a query sees. The causal mask and the window align to the bottom right."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32

from fmhatune_kernels.device.sequences import Sequences, Tile
from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.problem import Spec


class Lengths(NamedTuple):
    """`left` and `right` are None with no window."""

    queries: Sequences
    keys: Sequences
    left: Any
    right: Any


def lengths_of(spec: Spec, given: Given) -> Lengths:
    window = (given.left, given.right) if spec.window else (None, None)
    return Lengths(Sequences(given.q.shape[1], given.starts_q), Sequences(given.k.shape[1], given.starts_k), *window)


@dataclass(frozen=True)
class Mask:
    """For the tile whose last row is `last_row`. Keys are counted from `origin`, the first that any of its rows sees.

    A row sees those from `row + begin` to just before `row + end`. Either is None where there is no limit.
    """

    last_row: Int32
    origin: Any
    keys: Int32
    begin: Any
    end: Any
    tile_n: int

    @classmethod
    def of(cls, spec: Spec, lengths: Lengths, tile: Tile, tile_m: int, tile_n: int) -> "Mask":
        seq, keys = lengths.queries.length(tile.batch), lengths.keys.length(tile.batch)
        last_row, shift = tile.row + tile_m - 1, keys - seq
        if spec.varlen:
            keys = Int32(cutlass.select_(tile.row < seq, keys, 0))  # An empty tile is soon over.
        if not spec.window:
            return cls(last_row, 0, keys, None, shift + 1 if spec.causal else None, tile_n)
        origin = cutlass.max(cutlass.min(tile.row + shift - lengths.left, keys), 0)
        shift -= origin
        return cls(last_row, origin, keys - origin, shift - lengths.left, shift + lengths.right + 1, tile_n)

    def visible(self, row: Int32) -> Int32:
        """Where a row's keys end. Zero or less for a row that sees none."""
        return self.keys if self.end is None else cutlass.min(row + self.end, self.keys)

    def passed(self, row: Int32) -> Int32:
        """How many keys lie before a row's window. It may be less than zero."""
        return row + self.begin

    def _covering(self, keys: Int32) -> Int32:
        return Int32(Uint32(keys + self.tile_n - 1) // self.tile_n)

    @property
    def blocks(self) -> Int32:
        """The key blocks that the tile needs. One that sees no key takes one, all masked, so it is no special case."""
        return self._covering(cutlass.max(self.visible(self.last_row), 1))

    def clear_blocks(self, first_row: Int32) -> Int32:
        """How many key blocks, from the first, end before the keys of any row from `first_row` on do."""
        return Int32(Uint32(cutlass.max(self.visible(first_row), 0)) // self.tile_n)

    def edge_blocks(self, last_row: Int32) -> Int32:
        """How many key blocks, from the first, start before the window of some row up to `last_row`."""
        return self._covering(cutlass.max(self.passed(last_row), 0))
