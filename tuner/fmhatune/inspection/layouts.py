"""The DSL's layouts as plain data, which can be evaluated with no DSL."""

from dataclasses import dataclass
from typing import NamedTuple

ROWS = 128
ELEMENT_BYTES = 2
_LANE_SHIFT = 16  # A tensor-memory address is a lane above a column.

Mode = tuple[tuple[int, int], ...]  # sizes and strides, the fastest first


@dataclass(frozen=True)
class Tile:
    """All that the layouts of S, P and O depend on. `width` is the PV GEMM's n, which is the head size."""

    dtype: str
    width: int
    tile_n: int
    ctas: int = 1


@dataclass(frozen=True)
class Matrix:
    """A layout of rows and columns. `text` is the layout as the DSL prints it."""

    text: str
    rows: Mode
    columns: Mode

    def offset(self, row: int, column: int) -> int:
        total = 0
        for index, mode in ((row, self.rows), (column, self.columns)):
            for size, stride in mode:
                index, digit = divmod(index, size)
                total += digit * stride
        return total

    @property
    def width(self) -> int:
        total = 1
        for size, _ in self.columns:
            total *= size
        return total


@dataclass(frozen=True)
class InSmem:
    """A matrix in shared memory, with its swizzle.

    The swizzle XORs `bits` bits of the byte address, from bit `base + shift` on, into those from bit `base` on.
    """

    matrix: Matrix
    bits: int
    base: int
    shift: int

    @property
    def swizzle_bytes(self) -> int:
        return 1 << (self.base + self.bits)

    def unswizzled(self, row: int, column: int) -> int:
        return self.matrix.offset(row, column) * ELEMENT_BYTES

    def byte_offset(self, row: int, column: int) -> int:
        plain = self.unswizzled(row, column)
        return plain ^ (plain >> self.shift & ((1 << self.bits) - 1) << self.base)


class Cell(NamedTuple):
    lane: int
    column: int
    half: int


@dataclass(frozen=True)
class InTmem:
    """A matrix in tensor memory, in which `packing` elements share a 32-bit column."""

    matrix: Matrix
    packing: int

    def cell(self, row: int, column: int) -> Cell:
        word, half = divmod(self.matrix.offset(row, column), self.packing)
        return Cell(*divmod(word, 1 << _LANE_SHIFT), half)

    @property
    def columns(self) -> int:
        return self.cell(0, self.matrix.width - 1).column + 1


class ThreadPart(NamedTuple):
    """The 32-bit words of a matrix that one thread copies: how many, and the first and last as (lane, column)."""

    thread: int
    words: int
    first: tuple[int, int]
    last: tuple[int, int]


@dataclass(frozen=True)
class Layouts:
    tile: Tile
    s: InTmem
    o: InTmem
    p_tmem: InTmem
    p_smem: InSmem
    loads: tuple[ThreadPart, ...]  # of S
    stores: tuple[ThreadPart, ...]  # of P, to tensor memory
