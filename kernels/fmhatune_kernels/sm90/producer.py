"""The producer warps. The KV warp loads K and V. Each consumer's Q warp loads its Q and stores its O.

With `o_path` staged, an O warp stores both consumers' O instead.
"""

from typing import Any

import cutlass
from cutlass import Int16, Int32, const_expr, cute

from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.tma import TmaTensor
from fmhatune_kernels.device.v_tail import VTailLoader
from fmhatune_kernels.sm90.cta import Cta
from fmhatune_kernels.sm90.shares import NO_MORE, Share, share_of

# The next Q is prefetched with so many KV tiles left. A whole work tile ahead, the L2 may drop it before it is used.
_Q_LEAD = 3


def _tma_operands(
    tensor: TmaTensor, at: Coord, smem: cute.Tensor, stage: Int32, rank: Any = 0, ctas: int = 1
) -> tuple[cute.Tensor, cute.Tensor]:
    """The shared and the global operand of a TMA copy between one stage of `smem` and the tile that starts at `at`."""
    all_stages, gmem = tensor.partition(at, smem, rank=rank, ctas=ctas)
    return all_stages[None, stage], gmem


def _load_kv_tile(
    cta: Cta, tensor: TmaTensor, at: Coord, stages: cute.Tensor, stage: Int32, barrier: cute.Pointer
) -> None:
    """Loads a tile of K or V. Each CTA of a pair loads half, and multicasts it to both."""
    ctas = cta.plan.config.ctas
    smem, gmem = _tma_operands(tensor, at, stages, stage, cta.rank, ctas)
    cute.copy(tensor.atom, gmem, smem, tma_bar_ptr=barrier, **({"mcast_mask": Int16(0b11)} if ctas > 1 else {}))


def _load_k(cta: Cta, at: Coord, step: Int32) -> None:
    """In a joint stage, the arrival at the full barrier is left to V."""
    pipeline = cta.k_pipeline()
    pipeline.producer_acquire(step)
    if cta.plan.joint_stages:
        pipeline.producer_add_tx(step, cta.plan.k_bytes)
    else:
        pipeline.producer_expect_tx(step, cta.plan.k_bytes)
    _load_kv_tile(cta, cta.params.k, at, cta.k_smem(), pipeline.stage(step), pipeline.full_barrier(step))


def _load_whole_v(cta: Cta, at: Coord, step: Int32) -> None:
    pipeline = cta.v_pipeline()
    barrier = pipeline.producer_expect_tx(step, cta.plan.v_bytes)
    _load_kv_tile(cta, cta.params.v, at, cta.v_smem(), pipeline.stage(step), barrier)


def _load_v_tail(cta: Cta, tail_loader: VTailLoader, at: Coord, valid_rows: Int32, step: Int32) -> None:
    v, pipeline = cta.params.v, cta.v_pipeline()
    smem, gmem = _tma_operands(v, at, cta.v_smem(), pipeline.stage(step))
    v_tile = cta.v_smem()[None, None, pipeline.stage(step)]

    def copy(barrier: cute.Pointer) -> None:
        cute.copy(v.atom, gmem, smem, tma_bar_ptr=barrier)

    tail_loader.load(copy, v_tile, valid_rows, pipeline.full_barrier(step))


@cute.jit
def _load_v(cta: Cta, tail_loader: Any, at: Coord, valid_rows: Int32, step: Int32) -> None:
    """Fills an empty stage with V, whose sequence has `valid_rows` left. Only a packed batch has a `tail_loader`."""
    if const_expr(tail_loader is None):
        _load_whole_v(cta, at, step)
    elif valid_rows < cta.plan.config.tile_n:
        _load_v_tail(cta, tail_loader, at, valid_rows, step)
    else:
        _load_whole_v(cta, at, step)


def _kv_range(cta: Cta, work_index: Int32) -> tuple[Int32, Int32, Coord]:
    """A work tile's number of KV tiles, the keys from the first of them to the sequence's end, and where that lies."""
    work = cta.work_tile(work_index)
    mask = cta.mask(work)
    origin = Coord(mask.origin, cta.scheduler.kv_head(work), work.batch)
    return mask.kv_tiles, mask.keys, cta.params.seqlens.keys.for_tma_load(origin)


def _prefetch_q(cta: Cta, work_index: Int32) -> None:
    """Has the L2 fetch every consumer's Q of a work tile."""
    work = cta.work_tile(work_index)
    for warpgroup in map(Int32, range(cta.plan.warpgroups)):
        at = cta.params.seqlens.queries.for_tma_load(cta.warpgroup_start(warpgroup, work))
        _, gmem = _tma_operands(cta.params.q, at, cta.q_smem(warpgroup), Int32(0))
        cute.prefetch(cta.params.q.atom, gmem)


def _kv_producer_tail(cta: Cta, steps: Int32) -> None:
    """Keeps a CTA of a pair until the other's releases and copies have reached it."""
    if cta.plan.config.ctas == 1:
        return
    cta.k_pipeline().producer_tail(steps)
    if cta.plan.joint_stages:  # Nobody releases the last V, and this CTA's consumers may have sat it out.
        cta.v_pipeline().consumer_wait(steps - 1)
    else:
        cta.v_pipeline().producer_tail(steps)


@cute.jit
def run_kv_warp(cta: Cta) -> None:
    """Loads each work tile's KV tiles, last to first. V trails K by a step, the order in which stages are released."""
    step = valid_rows = Int32(0)
    tail_loader = VTailLoader.create(cta.v_tail_barrier()) if const_expr(cta.plan.spec.varlen) else None
    previous = Coord(Int32(0), Int32(0), Int32(0))
    for work_index in cutlass.range(cta.scheduler.work_count(), unroll=1):
        kv_tiles, keys, origin = _kv_range(cta, work_index)
        for done in cutlass.range(kv_tiles, unroll=1):
            at = Coord(origin.row + (kv_tiles - 1 - done) * cta.plan.config.tile_n, origin.head, origin.batch)
            _load_k(cta, at, step)
            if step > 0:
                if const_expr(not cta.plan.joint_stages):
                    cta.v_pipeline().producer_acquire(step - 1)
                _load_v(cta, tail_loader, previous, valid_rows, step - 1)
            elif const_expr(cta.plan.joint_stages):  # No V comes with the first K.
                cta.k_pipeline().producer_expect_tx(step, 0)
            if const_expr(cta.plan.prefetches_q):  # noqa: SIM102
                if (done == cutlass.max(kv_tiles - _Q_LEAD, 0)) & (work_index + 1 < cta.scheduler.work_count()):
                    _prefetch_q(cta, work_index + 1)
            previous = at
            valid_rows = keys - (at.row - origin.row)
            step += 1
    cta.v_pipeline().producer_acquire(step - 1)
    _load_v(cta, tail_loader, previous, valid_rows, step - 1)
    _kv_producer_tail(cta, step)


def _share_and_idle_after(cta: Cta, warpgroup: Int32, work: Coord) -> tuple[Share, Int32]:
    start = cta.warpgroup_start(warpgroup, work)
    return share_of(cta.plan, cta.mask(work), start.row, *cta.params.seqlens.queries.in_tensor(start))


def _write_share(cta: Cta, warpgroup: Int32, work_index: Int32, work_count: Int32, idle_steps: Int32) -> Int32:
    """Writes a share that follows so many `idle_steps`, and returns those that follow it."""
    share, idle_after = _share_and_idle_after(cta, warpgroup, cta.work_tile(cutlass.min(work_index, work_count - 1)))
    exists = work_index < work_count
    idle_steps += Int32(cutlass.select_(exists, share.idle_steps, 0))
    keys = Int32(cutlass.select_(exists, share.keys, NO_MORE))
    cta.shares(warpgroup).write(work_index, share._replace(idle_steps=idle_steps, keys=keys))
    return idle_after


def _q_start(cta: Cta, warpgroup: Int32, work_index: Int32) -> Coord:
    return Coord._make(map(cute.arch.make_warp_uniform, cta.shares(warpgroup).read(work_index).start))


def _load_q(cta: Cta, warpgroup: Int32, work_index: Int32) -> None:
    """The arrival at the full barrier comes later, when the next share has been written."""
    q, pipeline = cta.params.q, cta.q_pipeline(warpgroup)
    at = _q_start(cta, warpgroup, work_index)
    smem, gmem = _tma_operands(q, at, cta.q_smem(warpgroup), pipeline.stage(work_index))
    pipeline.producer_add_tx(work_index, cta.plan.q_bytes)
    cute.copy(q.atom, gmem, smem, tma_bar_ptr=pipeline.full_barrier(work_index))


def _store_o(cta: Cta, warpgroup: Int32, work_index: Int32) -> None:
    """Stores a finished O, and waits until TMA has read it, so that its buffer may be filled again."""
    stage = cta.o_pipeline(warpgroup).stage(work_index)
    smem, gmem = _tma_operands(cta.params.o, _q_start(cta, warpgroup, work_index), cta.o_smem(warpgroup), stage)
    cute.copy(cta.params.o.atom, smem, gmem)
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


@cute.jit
def run_q_warp(cta: Cta, warpgroup: Int32) -> None:
    """Writes one consumer's shares and loads its Q.

    With `o_path` smem, a buffer that the consumer releases holds an O to store first.
    """
    plan, work_count = cta.plan, cta.scheduler.work_count()
    pipeline, idle_steps = cta.q_pipeline(warpgroup), Int32(0)
    for work_index in cutlass.range(-1, work_count + plan.q_buffers, unroll=1):
        if work_index >= 0:
            pipeline.producer_acquire(work_index)
            if const_expr(plan.config.o_path == "smem"):  # noqa: SIM102
                if work_index >= plan.q_buffers:
                    _store_o(cta, warpgroup, work_index - plan.q_buffers)
            if work_index < work_count:
                _load_q(cta, warpgroup, work_index)
        if work_index < work_count:
            idle_steps = _write_share(cta, warpgroup, work_index + 1, work_count, idle_steps)
            if work_index >= 0:
                pipeline.producer_commit(work_index)


def _first_to_finish(cta: Cta, work_index: Int32) -> Int32:
    """The consumer whose O is ready first. Under a window the second may be, since it sits out the earliest keys."""
    if not cta.plan.spec.window:
        return Int32(0)
    work = cta.work_tile(work_index)
    first, second = (_share_and_idle_after(cta, Int32(warpgroup), work)[1] for warpgroup in range(2))
    return Int32(second > first)


@cute.jit
def run_o_warp(cta: Cta) -> None:
    """Lends the staging buffer to each consumer, and stores the O that it comes back with.

    Consumers get the buffer in the order in which they finish. In any other order they could deadlock: one that waits
    for the buffer releases no stages, and the other needs those to finish.
    """
    for work_index in cutlass.range(cta.scheduler.work_count(), unroll=1):
        first = _first_to_finish(cta, work_index)
        for place in cutlass.range(2, unroll=1):
            pipeline = cta.o_pipeline(first ^ place)
            pipeline.producer_commit(work_index)
            pipeline.producer_acquire(work_index + 1)
            _store_o(cta, first ^ place, work_index)
