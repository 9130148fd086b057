"""Gathers rows from anywhere in global memory into a swizzled tile of shared memory, by one warp's `cp.async`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute, select_
from cutlass.cute.nvgpu.warpgroup import SmemLayoutAtomKind, make_smem_layout_atom

from fmhatune_kernels.device.cache import select
from fmhatune_kernels.device.ptx import LANES, ptx
from fmhatune_kernels.device.vectors import VECTOR

_ELEMENT_BYTES = 2
_VECTOR_BYTES = VECTOR * _ELEMENT_BYTES
_SWIZZLES = {64: SmemLayoutAtomKind.K_SW128, 32: SmemLayoutAtomKind.K_SW64}


def block_columns(columns: int) -> int:
    """The width of the widest swizzle that divides a padded head size."""
    return next(width for width in _SWIZZLES if columns % width == 0)


def swizzled_layout(element: Any, rows: int, columns: int) -> cute.ComposedLayout:
    atom = make_smem_layout_atom(_SWIZZLES[block_columns(columns)], element)
    return cute.tile_to_shape(atom, (rows, columns), order=(0, 1))


class Tile(NamedTuple):
    """A tile of Q, K or V as both architectures' GEMMs read it: one block of swizzled columns after another."""

    address: Int32  # a multiple of 1,024
    rows: int
    columns: int

    def address_of(self, row: Any, column: int) -> Int32:
        """Where a row of the block that starts at `column` lies before the swizzle."""
        return self.address + (column * self.rows + row * block_columns(self.columns)) * _ELEMENT_BYTES


def _from_lane(address: Int64, lane: Int32) -> Int64:
    halves = ptx("mov.b64 {$0, $1}, $2;", [Int32, Int32], address, pure=True)
    return ptx("mov.b64 $0, {$1, $2};", [Int64], *(cute.arch.shuffle_sync(half, lane) for half in halves), pure=True)[0]


def start_gather(tile: Tile, hd: int, locate: Callable[[Int32], tuple[Any, Int64]]) -> None:
    """Starts to fill the tile. `locate` says whether a row exists, and its address.

    A row that does not exist becomes zeros, as do the columns past `hd`.
    Each lane locates one row of every 32, and then adjacent lanes copy adjacent bytes of one row.
    """
    width, lane = block_columns(tile.columns), cute.arch.lane_idx()
    lanes_per_row = width // VECTOR
    own_row, own_vector = lane >> (lanes_per_row.bit_length() - 1), lane & (lanes_per_row - 1)
    located = [locate(first + lane) for first in range(0, tile.rows, LANES)]
    addresses = [Int64(select_(exists, address, Int64(0))) for exists, address in located]
    for first in range(0, tile.rows, LANES // lanes_per_row):
        source = _from_lane(addresses[first // LANES], first % LANES + own_row)
        # The swizzle repeats every 8 rows, and moves a vector by the number of its line of 128 bytes.
        in_period = ((first % 8 + own_row) * lanes_per_row + own_vector) * _VECTOR_BYTES
        swizzled = in_period ^ ((in_period >> 7) & (lanes_per_row - 1)) * _VECTOR_BYTES
        for column in range(0, tile.columns, width):
            exists = source != 0 if column + width <= hd else (source != 0) & (own_vector * VECTOR < hd - column)
            target = tile.address_of(first // 8 * 8, column) + swizzled
            vector = source + Int64(own_vector * _VECTOR_BYTES) + column * _ELEMENT_BYTES
            ptx("cp.async.cg.shared.global [$0], [$1], 16, $2;", [], target, vector, select(exists, _VECTOR_BYTES, 0))


def finish_gathers() -> None:
    """Waits for this warp's copies. A GEMM may read them after any lane's next arrival at a barrier."""
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    # The tensor cores read shared memory through the async proxy, which does not see these copies without a fence.
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
