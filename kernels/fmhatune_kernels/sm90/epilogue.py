"""Stores of O and the LSE that go straight from a consumer's registers to global memory."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.vectors import VECTOR, copy_vector
from fmhatune_kernels.sm90.fragments import LANES_PER_ROW, by_rows, converted, lane_in_row, row_of


@cute.jit
def store_lse(lse: cute.Tensor, at: Coord, end: Int32, values: Sequence[Float32]) -> None:
    """Stores the LSE of a warpgroup's rows, which start at `at`, but for those from row `end` on."""
    for index in cutlass.range_constexpr(len(values)):
        row = at.row + row_of(index)
        if (lane_in_row() == 0) & (row < end):
            lse[at.batch, at.head, row] = values[index]


def gather_vectors(row: cute.Tensor) -> cute.Tensor:
    """Trades pairs of columns among a row's lanes, so that each has 8 adjacent columns of every 32.

    Four lanes then write two whole 32-byte sectors at once.
    """
    values = cute.make_rmem_tensor(cute.size(row), row.element_type)
    values.store(row.load().reshape(values.shape))
    pairs = cute.recast_tensor(values, Int32)
    for apart in (1, 2):
        lower = (lane_in_row() & apart) == 0
        for left in (index for index in range(cute.size(pairs)) if not index & apart):
            low, high = pairs[left], pairs[left + apart]
            received = cute.arch.shuffle_sync_bfly(Int32(cutlass.select_(lower, high, low)), apart)
            pairs[left] = Int32(cutlass.select_(lower, low, received))
            pairs[left + apart] = Int32(cutlass.select_(lower, received, high))
    return values


def _store_vector(values: cute.Tensor, row: cute.Pointer, index: int) -> None:
    column = cute.assume((LANES_PER_ROW * index + lane_in_row()) * VECTOR, divby=VECTOR)
    copy_vector(cute.local_tile(values, (VECTOR,), (index,)), cute.make_tensor(row + column, VECTOR))


@cute.jit
def store_row(values: cute.Tensor, start: cute.Pointer, columns: cutlass.Constexpr) -> None:
    """Stores this lane's part of a row of so many `columns`, from `gather_vectors`."""
    whole, lanes_left = divmod(columns // VECTOR, LANES_PER_ROW)
    for vector in cutlass.range_constexpr(whole):
        _store_vector(values, start, vector)
    if cutlass.const_expr(lanes_left > 0):  # noqa: SIM102
        if lane_in_row() < lanes_left:
            _store_vector(values, start, whole)


@cute.jit
def store_output(output: cute.Tensor, at: Coord, end: Int32, fragment: cute.Tensor) -> None:
    """Stores a warpgroup's rows of O, which start at `at`, but for those from row `end` on and the padding columns."""
    rows = by_rows(converted(fragment, output.element_type))
    for index in cutlass.range_constexpr(cute.size(rows, mode=[0])):
        values = gather_vectors(rows[index, None])
        row = at.row + row_of(index)
        if row < end:
            store_row(values, output[at.batch, row, at.head, None].iterator, output.shape[3])
