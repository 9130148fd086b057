"""The warps that move data: one streams K and V, and each consumer has one that brings its Q and takes its O."""

from typing import Any

import cutlass
from cutlass import Int16, Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.device.channel import Channel
from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.device.tail import Trimmer
from fmhatune_kernels.sm90.storage import Block, Mapped


def _ends(mapped: Mapped, at: Tile, tiles: cute.Tensor, slot: Int32, rank: Any = 0, ctas: int = 1) -> tuple[Any, Any]:
    """The shared and the global end of a TMA copy of one tile. Rows past the tensor read as 0 and are not written."""
    rows = cute.domain_offset((at.row, 0), mapped.coordinates[None, None, at.head, at.batch])
    box = cute.local_tile(rows, (cute.size(tiles, mode=[0]), cute.size(tiles, mode=[1])), (0, 0))
    near, far = cpasync.tma_partition(
        mapped.atom, rank, cute.make_layout(ctas), cute.group_modes(tiles, 0, 2), cute.group_modes(box, 0, 2)
    )
    return near[None, slot], far


def _load_block(block: Block, mapped: Mapped, at: Tile, tiles: cute.Tensor, channel: Channel, step: Int32) -> None:
    """Each block of a pair copies half, into both."""
    channel.acquire(step)
    near, far = _ends(mapped, at, tiles, channel.slot(step), block.rank, channel.ctas)
    to_both = {"mcast_mask": Int16(0b11)} if channel.ctas > 1 else {}
    cute.copy(mapped.atom, far, near, tma_bar_ptr=channel.expect(step, block.plan.kv_bytes), **to_both)


def _load_keys(block: Block, at: Tile, step: Int32) -> None:
    _load_block(block, block.arguments.k, at, block.k_tiles(), block.k_channel(), step)


def _load_values(block: Block, at: Tile, step: Int32) -> None:
    _load_block(block, block.arguments.v, at, block.v_tiles(), block.v_channel(), step)


def _trim_values(block: Block, trimmer: Trimmer, at: Tile, rows: Int32, step: Int32) -> None:
    v, channel = block.arguments.v, block.v_channel()
    channel.acquire(step)
    near, far = _ends(v, at, block.v_tiles(), channel.slot(step))
    matrix = block.v_tiles()[None, None, channel.slot(step)]
    trimmer.load(lambda barrier: cute.copy(v.atom, far, near, tma_bar_ptr=barrier), matrix, rows, channel.full(step))


@cute.jit
def _load_own_values(block: Block, trimmer: Any, at: Tile, rows: Int32, step: Int32) -> None:
    """The sequence has `rows` left from `at` on."""
    if const_expr(trimmer is None):
        _load_values(block, at, step)
    elif rows < block.plan.config.tile_n:
        _trim_values(block, trimmer, at, rows, step)
    else:
        _load_values(block, at, step)


def _keys_of(block: Block, turn: Int32) -> tuple[Int32, Int32, Tile]:
    """A tile's number of key blocks, the keys from the first of them to the sequence's end, and where that lies."""
    mask = block.mask(tile := block.tile(turn))
    first = Tile(mask.origin, block.scheduler.kv_head(tile), tile.batch)
    return mask.blocks, mask.keys, block.arguments.lengths.keys.for_load(first)


def _drain(block: Block, steps: Int32) -> None:
    if block.plan.config.ctas > 1:
        block.k_channel().drain(steps)
        block.v_channel().drain(steps)


@cute.jit
def stream_keys_and_values(block: Block) -> None:
    """From each tile's last key block to its first. V trails K by a step, which is the order in which slots free."""
    step = rows = Int32(0)
    trimmer = Trimmer.create(block.tail_barrier()) if const_expr(block.plan.spec.varlen) else None
    before = Tile(Int32(0), Int32(0), Int32(0))
    for turn in cutlass.range(block.scheduler.count(), unroll=1):
        blocks, keys, first = _keys_of(block, turn)
        for done in cutlass.range(blocks, unroll=1):
            at = Tile(first.row + (blocks - 1 - done) * block.plan.config.tile_n, first.head, first.batch)
            _load_keys(block, at, step)
            if step > 0:
                _load_own_values(block, trimmer, before, rows, step - 1)
            before, rows = at, keys - (at.row - first.row)
            step += 1
    _load_own_values(block, trimmer, before, rows, step - 1)
    _drain(block, step)


def _queries_of(block: Block, warpgroup: Int32, turn: Int32) -> Tile:
    return block.arguments.lengths.queries.for_load(block.share(warpgroup, block.tile(turn)))


def _load_queries(block: Block, warpgroup: Int32, turn: Int32) -> None:
    q, channel = block.arguments.q, block.q_channel(warpgroup)
    near, far = _ends(q, _queries_of(block, warpgroup, turn), block.q_tiles(warpgroup), channel.slot(turn))
    cute.copy(q.atom, far, near, tma_bar_ptr=channel.expect(turn, block.plan.q_bytes))


def _prefetch_queries(block: Block, warpgroup: Int32, turn: Int32) -> None:
    _, far = _ends(block.arguments.q, _queries_of(block, warpgroup, turn), block.q_tiles(warpgroup), Int32(0))
    cute.prefetch(block.arguments.q.atom, far)


def _store_output(block: Block, warpgroup: Int32, turn: Int32) -> None:
    slot = block.q_channel(warpgroup).slot(turn)
    near, far = _ends(block.arguments.o, _queries_of(block, warpgroup, turn), block.q_tiles(warpgroup), slot)
    cute.copy(block.arguments.o.atom, near, far)
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


@cute.jit
def serve_consumer(block: Block, warpgroup: Int32) -> None:
    """A slot that the consumer releases holds its finished O, if O goes through shared memory."""
    plan, count = block.plan, block.scheduler.count()
    acquire = block.q_channel(warpgroup).acquire
    for turn in cutlass.range(count + plan.q_stages, unroll=1):
        if const_expr(plan.persistent and plan.q_stages == 1):  # noqa: SIM102
            # The only slot frees just before it is needed again: too late for a trip to device memory.
            if turn < count:
                _prefetch_queries(block, warpgroup, turn)
        acquire(turn)
        if const_expr(plan.config.o_path == "smem"):  # noqa: SIM102
            if turn >= plan.q_stages:
                _store_output(block, warpgroup, turn - plan.q_stages)
        if turn < count:
            _load_queries(block, warpgroup, turn)
