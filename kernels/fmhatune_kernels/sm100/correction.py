"""Rescales O when a row's reference has moved: in a warpgroup of its own, or called from the softmax warps.

After each second product, one number a row says what becomes of O: a factor, or at the tile's end the normaliser.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, const_expr, cute

from fmhatune_kernels.sm100 import epilogue, rows
from fmhatune_kernels.sm100.layouts import as_matrix
from fmhatune_kernels.sm100.plan import CHUNK
from fmhatune_kernels.sm100.storage import Block, Seat


def send(block: Block, seat: Seat, tile: Any, step: Int32, factor: Float32) -> None:
    channel = block.channel("factors", tile)
    channel.acquire(step)
    block.factors(tile)[seat.row] = factor
    channel.publish(step)


def _receive(block: Block, seat: Seat, tile: int, step: Int32) -> Float32:
    channel = block.channel("factors", tile)
    channel.wait(step)
    factor = block.factors(tile)[seat.row]
    channel.release(step)
    return factor


@cute.jit
def _scale_output(block: Block, seat: Seat, tile: Any, factor: Float32) -> None:
    output = as_matrix(block.o(tile))
    for chunk in cutlass.range(block.plan.width // CHUNK, unroll=1):
        values = rows.load(output, seat.warp, chunk, CHUNK)
        rows.await_loads()
        rows.scale(values, factor)
        rows.store(output, seat.warp, chunk, values)
    rows.await_stores()


@cute.jit
def rescale(block: Block, seat: Seat, tile: Any, step: Int32, factor: Float32) -> None:
    """Between the second products of `step` and of the next."""
    block.channel("O", tile).wait(step)
    needed = cute.arch.vote_any_sync(factor < 1.0) if const_expr(block.plan.lazy) else True
    if needed:
        _scale_output(block, seat, tile, factor)
    block.channel("O", tile).release(step)


@cute.jit
def correct(block: Block, seat: Seat) -> None:
    step = Int32(0)
    for turn in cutlass.range(block.scheduler.count(), unroll=1):
        work = block.scheduler.tile(turn)
        for _ in cutlass.range(block.mask(work).blocks - 1, unroll=1):
            for tile in cutlass.range_constexpr(block.plan.tiles):
                rescale(block, seat, tile, step, _receive(block, seat, tile, step))
            step += 1
        for tile in cutlass.range_constexpr(block.plan.tiles):
            epilogue.store_output(block, seat, work, tile, step, _receive(block, seat, tile, step))
        step += 1
