"""The two warps that load: one brings Q and K, the other V. Key blocks go from a tile's last to its first."""

from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.device.tail import Trimmer
from fmhatune_kernels.sm100.storage import Block, Mapped


@cute.jit
def _load(block: Block, name: cutlass.Constexpr, mapped: Mapped, at: Tile, column: Any, tile: Any, item: Int32) -> None:
    channel = block.channel(name, tile)
    channel.acquire(item)
    if block.rank == 0:
        channel.expect(item, block.plan.bytes(name).size)
    near, far = mapped.ends(at, column, block.box(name, tile + channel.slot(item)))
    cute.copy(mapped.atom, far, near, tma_bar_ptr=channel.full(item))


def _first_keys(block: Block, work: Tile) -> Tile:
    return block.arguments.lengths.keys.for_load(
        Tile(block.mask(work).origin, block.scheduler.kv_head(work), work.batch)
    )


def _keys(block: Block, first: Tile, index: Int32) -> Tile:
    return first._replace(row=first.row + index * block.plan.config.tile_n)


def _load_keys(block: Block, at: Tile, step: Int32) -> None:
    """Each block of a pair takes half of the keys."""
    own = at._replace(row=at.row + block.rank * (block.plan.config.tile_n // 2))
    _load(block, "K", block.arguments.k, own, 0, 0, step)


def _load_values(block: Block, at: Tile, step: Int32) -> None:
    """Each block of a pair takes half of the columns."""
    _load(block, "V", block.arguments.v, at, block.rank * (block.plan.width // 2), 0, step)


def _trim_values(block: Block, trimmer: Any, at: Tile, rows: Int32, step: Int32) -> None:
    v, channel = block.arguments.v, block.channel("V")
    channel.acquire(step)
    near, far = v.ends(at, 0, matrix := block.box("V", channel.slot(step)))
    trimmer.load(lambda barrier: cute.copy(v.atom, far, near, tma_bar_ptr=barrier), matrix, rows, channel.full(step))


def _queries(block: Block, work: Tile, tile: int) -> Tile:
    return block.arguments.lengths.queries.for_load(block.queries(work, tile))


def _load_queries(block: Block, work: Tile, turn: Int32) -> None:
    for tile in range(block.plan.tiles):
        _load(block, "Q", block.arguments.q, _queries(block, work, tile), 0, tile, turn)


def _prefetch_queries(block: Block, work: Tile) -> None:
    """Q's only slot frees just before it is needed again: too late for a trip to device memory."""
    for tile in range(block.plan.tiles):
        _, far = block.arguments.q.ends(_queries(block, work, tile), 0, block.box("Q", tile))
        cute.prefetch(block.arguments.q.atom, far)


@cute.jit
def load_queries_and_keys(block: Block) -> None:
    step, turns = Int32(0), block.scheduler.count()
    for turn in cutlass.range(turns, unroll=1):
        work = block.scheduler.tile(turn)
        blocks, first = block.mask(work).blocks, _first_keys(block, work)
        if const_expr(block.plan.persistent):
            _prefetch_queries(block, work)
        for done in cutlass.range(blocks, unroll=1):
            _load_keys(block, _keys(block, first, blocks - 1 - done), step)
            if done == 0:
                _load_queries(block, work, turn)
            step += 1
    block.channel("K").drain(step)
    for tile in cutlass.range_constexpr(block.plan.tiles):
        block.channel("Q", tile).drain(turns)


@cute.jit
def load_values(block: Block) -> None:
    step, tile_n = Int32(0), block.plan.config.tile_n
    trimmer = Trimmer.create(block.tail_barrier()) if const_expr(block.plan.spec.varlen) else None
    for turn in cutlass.range(block.scheduler.count(), unroll=1):
        work = block.scheduler.tile(turn)
        blocks, first = block.mask(work).blocks, _first_keys(block, work)
        for done in cutlass.range(blocks, unroll=1):
            at, rows = _keys(block, first, blocks - 1 - done), block.mask(work).keys - (blocks - 1 - done) * tile_n
            if const_expr(trimmer is None):
                _load_values(block, at, step)
            elif rows < tile_n:
                _trim_values(block, trimmer, at, rows, step)
            else:
                _load_values(block, at, step)
            step += 1
    block.channel("V").drain(step)
