"""Which keys a query sees. The causal mask and the window align to the bottom right."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32

from fmhatune_kernels.device.sequences import Coord, Sequences
from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.problem import Spec


class SeqlenInfo(NamedTuple):
    """The launch's sequence lengths and its window. The window's sides are None in a kernel that has no window."""

    queries: Sequences
    keys: Sequences
    window_left: Any
    window_right: Any


def seqlen_info(spec: Spec, given: Given) -> SeqlenInfo:
    queries = Sequences(given.q.shape[1], given.starts_q)
    keys = Sequences(given.k.shape[1], given.starts_k)
    window = (given.left, given.right) if spec.window else (None, None)
    return SeqlenInfo(queries, keys, *window)


@dataclass(frozen=True)
class Mask:
    """The mask of one work tile, and the KV tiles that it needs.

    Keys and KV tiles are counted from `origin`, the first key that any row of the work tile sees. Query `row` sees the
    keys from `row + begin_offset` to just before `row + end_offset`. An offset is None where that side has no limit.
    """

    last_row: Int32
    origin: Any
    keys: Int32  # from the origin to the end of the sequence
    begin_offset: Any
    end_offset: Any
    tile_n: int

    @classmethod
    def of(cls, spec: Spec, seqlens: SeqlenInfo, work: Coord, tile_m: int, tile_n: int) -> "Mask":
        queries = seqlens.queries.length(work.batch)
        keys = seqlens.keys.length(work.batch)
        last_row = work.row + tile_m - 1
        diagonal = keys - queries
        if spec.varlen:
            # A work tile past the end of its sequence gets no keys, so that it takes a single step.
            keys = Int32(cutlass.select_(work.row < queries, keys, 0))
        if not spec.window:
            return cls(last_row, 0, keys, None, diagonal + 1 if spec.causal else None, tile_n)
        left, right = seqlens.window_left, seqlens.window_right
        origin = cutlass.max(cutlass.min(work.row + diagonal - left, keys), 0)
        diagonal -= origin
        return cls(last_row, origin, keys - origin, diagonal - left, diagonal + right + 1, tile_n)

    def key_begin(self, row: Int32) -> Int32:
        """The first key of a row's window. It is negative if the window starts before the origin."""
        return row + self.begin_offset

    def key_end(self, row: Int32) -> Int32:
        """One past the last key that a row sees. It is zero or less for a row that sees none."""
        return self.keys if self.end_offset is None else cutlass.min(row + self.end_offset, self.keys)

    def _kv_tiles_covering(self, keys: Int32) -> Int32:
        return Int32(Uint32(keys + self.tile_n - 1) // self.tile_n)

    @property
    def kv_tiles(self) -> Int32:
        """How many KV tiles the work tile needs. With no visible key it takes one, fully masked: no special case."""
        return self._kv_tiles_covering(cutlass.max(self.key_end(self.last_row), 1))

    def unmasked_begin(self, last_row: Int32) -> Int32:
        """The first KV tile that the window's left edge does not cut, for any row up to `last_row`."""
        return self._kv_tiles_covering(cutlass.max(self.key_begin(last_row), 0))

    def unmasked_end(self, first_row: Int32) -> Int32:
        """The first KV tile that the diagonal or the sequence's end cuts, for some row from `first_row` on."""
        return Int32(Uint32(cutlass.max(self.key_end(first_row), 0)) // self.tile_n)
