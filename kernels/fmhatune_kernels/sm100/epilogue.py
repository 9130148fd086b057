"""A finished tile's results. Each warp sends its 32 rows of O through a slab of shared memory that is its alone."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.sm100 import rows
from fmhatune_kernels.sm100.layouts import as_matrix
from fmhatune_kernels.sm100.plan import CHUNK, SLAB, WARP, WARPS
from fmhatune_kernels.sm100.storage import Block, Seat


def await_slab() -> None:
    """Until TMA has read what this warp last gave it."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


def _fill_slab(slab: cute.Tensor, output: cute.Tensor, seat: Seat, index: Int32, inverse: Float32) -> None:
    for part in range(SLAB // CHUNK):
        values = rows.load(output, seat.warp, index * (SLAB // CHUNK) + part, CHUNK)
        rows.await_loads()
        rows.scale(values, inverse)
        rounded = rows.narrow(values, slab.element_type)
        if part == 0:
            await_slab()
        rows.store_shared(slab, seat.row & (WARP - 1), part, rounded)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()


def _send_slab(block: Block, slab: cute.Tensor, at: Tile, index: Int32) -> None:
    near, far = block.arguments.o.ends(at, index * SLAB, slab)
    with cute.arch.elect_one():
        cute.copy(block.arguments.o.atom, near, far)
    cute.arch.cp_async_bulk_commit_group()


@cute.jit
def store_output(block: Block, seat: Seat, work: Tile, tile: Any, last_step: Int32, inverse: Float32) -> None:
    start = block.arguments.lengths.queries.for_store(block.queries(work, tile))
    at = start._replace(row=start.row + seat.warp * WARP)
    slab = block.box("O", seat.warpgroup * WARPS + seat.warp)
    block.channel("O", tile).wait(last_step)
    for index in cutlass.range(block.plan.width // SLAB, unroll=1):
        _fill_slab(slab, as_matrix(block.o(tile)), seat, index, inverse)
        _send_slab(block, slab, at, index)
    block.channel("O", tile).release(last_step)


@cute.jit
def store_lse(block: Block, seat: Seat, work: Tile, tile: Any, value: Float32) -> None:
    at, end = block.arguments.lengths.queries.in_tensor(block.queries(work, tile))
    row, lse = at.row + seat.row, block.arguments.lse
    if (block.arguments.store_lse != 0) & (row < end):
        lse[at.batch, at.head, row] = value
