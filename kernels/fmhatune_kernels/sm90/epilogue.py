"""Results that go straight from a consumer's registers to global memory."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.sm90.fragments import by_rows, lane_in_row, rounded, row_of


@cute.jit
def store_lse(lse: cute.Tensor, at: Tile, end: Int32, values: Sequence[Float32]) -> None:
    for index in cutlass.range_constexpr(len(values)):
        row = at.row + row_of(index)
        if (lane_in_row() == 0) & (row < end):
            lse[at.batch, at.head, row] = values[index]


def _gather_fours(row: cute.Tensor) -> cute.Tensor:
    """Trades pairs with the neighbouring lane, so that a thread has 4 adjacent columns of every 16.

    Four lanes then write one whole 32-byte sector.
    """
    values = cute.make_rmem_tensor(cute.size(row), row.element_type)
    values.store(row.load().reshape(values.shape))
    pairs = cute.recast_tensor(values, Int32)
    even = (lane_in_row() & 1) == 0
    for left in range(0, cute.size(pairs), 2):
        low, high = pairs[left], pairs[left + 1]
        received = cute.arch.shuffle_sync_bfly(Int32(cutlass.select_(even, high, low)), 1)
        pairs[left] = Int32(cutlass.select_(even, low, received))
        pairs[left + 1] = Int32(cutlass.select_(even, received, high))
    return cute.recast_tensor(values, Int64)


def _store_groups(fours: cute.Tensor, start: cute.Pointer, first: int, count: int) -> None:
    """As one copy. The compiler would split single stores in halves, which then fill no sector."""
    if count:
        source = cute.make_tensor(fours.iterator + first, count)
        cute.autovec_copy(source, cute.make_tensor(start + 4 * first, cute.make_layout(count, stride=4)))


@cute.jit
def store_output(output: cute.Tensor, at: Tile, end: Int32, fragment: cute.Tensor) -> None:
    rows = by_rows(rounded(fragment, output.element_type))
    first_four = (lane_in_row() & 1) * 2 + (lane_in_row() >> 1)
    for index in cutlass.range_constexpr(cute.size(rows, mode=[0])):
        fours = _gather_fours(rows[index, None])
        row = at.row + row_of(index)
        if row < end:
            start = cute.recast_ptr(output[at.batch, row, at.head, None].iterator, dtype=Int64) + first_four
            _store_groups(fours, start, 0, output.shape[3] // 16)
            if cutlass.const_expr(output.shape[3] % 16 != 0):  # noqa: SIM102
                if first_four < 2:
                    _store_groups(fours, start, output.shape[3] // 16, 1)
