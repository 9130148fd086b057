"""The two load warps. One loads Q and K, and the other V. Each takes a work tile's KV tiles last to first."""

from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.tma import TmaTensor
from fmhatune_kernels.device.v_tail import VTailLoader
from fmhatune_kernels.sm100.cta import Cta
from fmhatune_kernels.sm100.work_tiles import WorkTile, for_each_work_tile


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
def _load_q_and_k(cta: Cta, work: WorkTile) -> None:
    """A work tile's first K goes before its Q, whose buffer the previous work tile releases last."""
    origin = _kv_origin(cta, work.at)
    if const_expr(cta.plan.persistent or cta.plan.dynamic):
        _prefetch_q(cta, work.at)
    for done in cutlass.range(work.steps, unroll=1):
        _load_k(cta, _kv_tile_start(cta, origin, work.steps - 1 - done), work.first_step + done)
        if done == 0:
            _load_q(cta, work.at, work.index)


def run_qk_load_warp(cta: Cta) -> None:
    work_count, steps = for_each_work_tile(cta, partial(_load_q_and_k, cta), requests=True)
    cta.pipeline("K").producer_tail(steps)
    for q_stage in range(cta.plan.q_stages):
        cta.pipeline("Q", q_stage).producer_tail(work_count)


@cute.jit
def _load_all_v(cta: Cta, tail_loader: Any, work: WorkTile) -> None:
    origin, tile_n = _kv_origin(cta, work.at), cta.plan.config.tile_n
    for done in cutlass.range(work.steps, unroll=1):
        at, step = _kv_tile_start(cta, origin, work.steps - 1 - done), work.first_step + done
        valid_rows = cta.mask(work.at).keys - (work.steps - 1 - done) * tile_n
        if const_expr(tail_loader is None):
            _load_v(cta, at, step)
        elif valid_rows < tile_n:
            _load_v_tail(cta, tail_loader, at, valid_rows, step)
        else:
            _load_v(cta, at, step)


def run_v_load_warp(cta: Cta) -> None:
    """Loads V. In a packed batch it also zeroes the rows that lie past a sequence's end."""
    tail_loader = VTailLoader.create(cta.v_tail_barrier()) if cta.plan.spec.varlen else None
    _, steps = for_each_work_tile(cta, partial(_load_all_v, cta, tail_loader))
    cta.pipeline("V").producer_tail(steps)
