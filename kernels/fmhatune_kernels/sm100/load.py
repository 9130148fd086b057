"""The two load warps. One loads Q and K, and the other V. Each takes a work tile's KV tiles last to first."""

from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.tma import TmaTensor
from fmhatune_kernels.device.v_tail import VTailLoader
from fmhatune_kernels.sm100.cta import Cta


@cute.jit
def _load(
    cta: Cta, name: cutlass.Constexpr, tensor: TmaTensor, at: Coord, column: Any, q_stage: Any, item: Int32
) -> None:
    """Loads one item of the pipeline `name`. In a pair, both CTAs' bytes are counted on the leader's barrier."""
    pipeline = cta.pipeline(name, q_stage)
    pipeline.producer_acquire(item)
    if cta.rank == 0:
        pipeline.producer_expect_tx(item, cta.plan.smem_region(name).size)
    smem, gmem = tensor.partition(at, cta.tma_box(name, q_stage + pipeline.stage(item)), column)
    cute.copy(tensor.atom, gmem, smem, tma_bar_ptr=pipeline.full_barrier(item))


def _kv_origin(cta: Cta, work: Coord) -> Coord:
    """Where a work tile's first KV tile starts in K and V."""
    origin = Coord(cta.mask(work).origin, cta.scheduler.kv_head(work), work.batch)
    return cta.params.seqlens.keys.for_tma_load(origin)


def _kv_tile_start(cta: Cta, origin: Coord, kv_tile: Int32) -> Coord:
    return origin._replace(row=origin.row + kv_tile * cta.plan.config.tile_n)


def _load_k(cta: Cta, at: Coord, step: Int32) -> None:
    """Loads a step's tile of K. Each CTA of a pair takes half of the keys."""
    own = at._replace(row=at.row + cta.rank * (cta.plan.config.tile_n // 2))
    _load(cta, "K", cta.params.k, own, 0, 0, step)


def _load_v(cta: Cta, at: Coord, step: Int32) -> None:
    """Loads a step's tile of V. Each CTA of a pair takes half of the columns."""
    _load(cta, "V", cta.params.v, at, cta.rank * (cta.plan.padded_hd_v // 2), 0, step)


def _load_v_tail(cta: Cta, tail_loader: Any, at: Coord, valid_rows: Int32, step: Int32) -> None:
    v, pipeline = cta.params.v, cta.pipeline("V")
    pipeline.producer_acquire(step)
    v_tile = cta.tma_box("V", pipeline.stage(step))
    smem, gmem = v.partition(at, v_tile)

    def copy(barrier: cute.Pointer) -> None:
        cute.copy(v.atom, gmem, smem, tma_bar_ptr=barrier)

    tail_loader.load(copy, v_tile, valid_rows, pipeline.full_barrier(step))


def _q_start(cta: Cta, work: Coord, q_stage: int) -> Coord:
    return cta.params.seqlens.queries.for_tma_load(cta.q_stage_start(work, q_stage))


def _load_q(cta: Cta, work: Coord, work_index: Int32) -> None:
    for q_stage in range(cta.plan.q_stages):
        _load(cta, "Q", cta.params.q, _q_start(cta, work, q_stage), 0, q_stage, work_index)


def _prefetch_q(cta: Cta, work: Coord) -> None:
    """Brings Q into the L2. Its only buffer is released too late to hide a trip to device memory."""
    for q_stage in range(cta.plan.q_stages):
        _, gmem = cta.params.q.partition(_q_start(cta, work, q_stage), cta.tma_box("Q", q_stage))
        cute.prefetch(cta.params.q.atom, gmem)


@cute.jit
def run_qk_load_warp(cta: Cta) -> None:
    """Loads Q and K. A work tile's first K goes before its Q, whose buffer the previous work tile releases last."""
    step, work_count = Int32(0), cta.scheduler.work_count()
    for work_index in cutlass.range(work_count, unroll=1):
        work = cta.scheduler.work_tile(work_index)
        kv_tiles = cta.mask(work).kv_tiles
        origin = _kv_origin(cta, work)
        if const_expr(cta.plan.persistent):
            _prefetch_q(cta, work)
        for done in cutlass.range(kv_tiles, unroll=1):
            _load_k(cta, _kv_tile_start(cta, origin, kv_tiles - 1 - done), step)
            if done == 0:
                _load_q(cta, work, work_index)
            step += 1
    cta.pipeline("K").producer_tail(step)
    for q_stage in cutlass.range_constexpr(cta.plan.q_stages):
        cta.pipeline("Q", q_stage).producer_tail(work_count)


@cute.jit
def run_v_load_warp(cta: Cta) -> None:
    """Loads V. In a packed batch it also zeroes the rows that lie past a sequence's end."""
    step, tile_n = Int32(0), cta.plan.config.tile_n
    tail_loader = VTailLoader.create(cta.v_tail_barrier()) if const_expr(cta.plan.spec.varlen) else None
    for work_index in cutlass.range(cta.scheduler.work_count(), unroll=1):
        work = cta.scheduler.work_tile(work_index)
        kv_tiles = cta.mask(work).kv_tiles
        origin = _kv_origin(cta, work)
        for done in cutlass.range(kv_tiles, unroll=1):
            at = _kv_tile_start(cta, origin, kv_tiles - 1 - done)
            valid_rows = cta.mask(work).keys - (kv_tiles - 1 - done) * tile_n
            if const_expr(tail_loader is None):
                _load_v(cta, at, step)
            elif valid_rows < tile_n:
                _load_v_tail(cta, tail_loader, at, valid_rows, step)
            else:
                _load_v(cta, at, step)
            step += 1
    cta.pipeline("V").producer_tail(step)
