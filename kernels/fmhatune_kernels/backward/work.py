"""A pass's work tiles, and for each the streamed tiles that it meets and the mask between the two."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Uint32

from fmhatune_kernels.device.sequences import Coord


def _select(condition: Boolean, yes: Any, no: Any) -> Int32:
    return Int32(cutlass.select_(condition, yes, no))


@dataclass(frozen=True)
class Band:
    """The visible part of S for one sequence. Row r, of the resident side, sees the columns from r + low to r + high.

    `low` or `high` is None where that side has no limit.
    """

    rows: Int32
    columns: Int32
    low: Any
    high: Any

    @classmethod
    def of(cls, queries: Int32, keys: Int32, left: Any, right: Any, over_keys: bool) -> "Band":
        """The band of a window whose sides are None where they have no limit. It aligns to the bottom right."""
        rows, columns, before, after = (keys, queries, right, left) if over_keys else (queries, keys, left, right)
        diagonal = columns - rows
        low = None if before is None else diagonal - before
        return cls(rows, columns, low, None if after is None else diagonal + after)

    def column_begin(self, row: Int32) -> Int32:
        return Int32(0) if self.low is None else cutlass.max(row + self.low, 0)

    def column_end(self, row: Int32) -> Int32:
        """One past the last column that a row sees. It may be 0 or less."""
        return self.columns if self.high is None else cutlass.min(row + self.high + 1, self.columns)


@dataclass(frozen=True)
class Work:
    """A work tile: resident rows from `at`, which meet `tiles` streamed tiles of each of `heads` heads.

    The streamed tiles run from number `first_tile` in the `direction` of +1 or -1, with the heads innermost.
    """

    at: Coord
    band: Band
    first_tile: Int32
    direction: Any
    tiles: Int32
    first_head: Int32
    heads: Any

    @classmethod
    def of(
        cls, at: Coord, band: Band, rows: int, streamed_rows: int, first_head: Int32, heads: Any, downwards: Any
    ) -> "Work":
        last_row = cutlass.min(at.row + rows, band.rows) - 1
        begin, end = band.column_begin(at.row), band.column_end(last_row)
        first, last = Int32(Uint32(begin) // streamed_rows), Int32(Uint32(end - 1) // streamed_rows)
        tiles = _select((begin < end) & (at.row < band.rows), last + 1 - first, 0)
        if downwards is None:
            return cls(at, band, first, 1, tiles, first_head, heads)
        return cls(at, band, _select(downwards, last, first), _select(downwards, -1, 1), tiles, first_head, heads)

    @property
    def steps(self) -> Int32:
        return self.tiles * self.heads
