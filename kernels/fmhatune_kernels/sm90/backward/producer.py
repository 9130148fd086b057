"""The producer warps: one loads the streamed tiles, and one the resident tiles."""

from typing import Any

from cutlass import Float32, Int32, cute

from fmhatune_kernels.backward import bulk
from fmhatune_kernels.backward.q_tiles import run_of
from fmhatune_kernels.device.branches import either, when
from fmhatune_kernels.device.sequences import Coord, Sequences
from fmhatune_kernels.device.v_tail import VTailLoader
from fmhatune_kernels.sm90.backward.cta import Cta, Step, resident_and_streamed
from fmhatune_kernels.sm90.backward.plan import FLOAT_BYTES
from fmhatune_kernels.sm90.backward.work import Work

STREAMING_WARP, RESIDENT_WARP = 0, 1


def _tail_loader(cta: Cta, warp: int) -> Any:
    """A packed sequence's last tile runs on into the next sequence, whose NaN must not spread: the warp zeroes it."""
    return VTailLoader.create(cta.tail_barrier(warp)) if cta.plan.spec.varlen else None


def _load_tile(cta: Cta, region: str, item: Int32, sequences: Sequences, at: Coord, tail_loader: Any) -> None:
    """Fills a stage, which the caller has acquired, with the tile that starts at `at`."""
    tensor, pipeline, tiles = getattr(cta.params, region), cta.pipeline(region), cta.tiles(region)
    stages, gmem = tensor.partition(sequences.for_tma_load(at), tiles)
    tile = tiles[None, None, pipeline.stage(item)]

    def copy(barrier: cute.Pointer) -> None:
        cute.copy(tensor.atom, gmem, stages[None, pipeline.stage(item)], tma_bar_ptr=barrier)

    def load_whole() -> None:
        copy(pipeline.producer_expect_tx(item, cute.size(tile) * tile.element_type.width // 8))

    if tail_loader is None:
        load_whole()
        return
    rows = sequences.length(at.batch) - at.row
    either(
        rows < cute.size(tile, mode=[0]),
        lambda: tail_loader.load(copy, tile, rows, pipeline.full_barrier(item)),
        load_whole,
    )


def _load_row_values(cta: Cta, name: str, region: str, step: Step) -> None:
    """Loads a Q tile's LSE or delta, which arrives with the stage of `region`."""
    pipeline, rows = cta.pipeline(region), cta.plan.streamed_rows
    source = run_of(getattr(cta.params, name), step.q_tile, rows)
    target = cta.pointer(name, Float32) + pipeline.stage(step.number) * rows
    with cute.arch.elect_one():
        cute.arch.mbarrier_expect_tx(pipeline.full_barrier(step.number), rows * FLOAT_BYTES)
        bulk.load(source, target, rows * FLOAT_BYTES, pipeline.full_barrier(step.number))
    cute.arch.sync_warp()


def run_streaming_warp(cta: Cta) -> None:
    plan, tail_loader = cta.plan, _tail_loader(cta, STREAMING_WARP)
    _, streamed = resident_and_streamed(plan, cta.params.seqlens)

    def load_step(work: Work, step: Step) -> None:
        at = Coord(step.tile * plan.streamed_rows, step.head, work.at.batch)
        for region, row_values in (("streamed_score", "lse_log2"), ("streamed_value", "delta")):
            cta.pipeline(region).producer_acquire(step.number)
            if plan.over_keys and (plan.needs_ds or row_values != "delta"):
                _load_row_values(cta, row_values, region, step)
            _load_tile(cta, region, step.number, streamed, at, tail_loader)

    def load_work_tile(work: Work, first_step: Int32, _: Int32) -> None:
        cta.for_each_step(work, first_step, lambda step: load_step(work, step))

    cta.for_each_work_tile(load_work_tile)


def run_resident_warp(cta: Cta) -> None:
    plan, tail_loader = cta.plan, _tail_loader(cta, RESIDENT_WARP)
    resident, _ = resident_and_streamed(plan, cta.params.seqlens)
    # In the order in which their stages come free. The value tensor is last read by a step's second GEMM.
    regions = ["resident_value", "resident_score"] if plan.needs_ds else ["resident_score"]
    regions.sort(key=lambda region: -cta.pipeline(region).stages)

    def load(work: Work, item: Int32) -> None:
        at = work.at._replace(head=cta.kv_head(work.at.head)) if plan.over_keys else work.at
        for region in regions:
            # An only stage is released just before it is needed again: too late for a trip to device memory.
            if plan.persistent and cta.pipeline(region).stages == 1:
                tensor = getattr(cta.params, region)
                cute.prefetch(tensor.atom, tensor.partition(resident.for_tma_load(at), cta.tiles(region))[1])
        for region in regions:
            cta.pipeline(region).producer_acquire(item)
            _load_tile(cta, region, item, resident, at, tail_loader)

    cta.for_each_work_tile(lambda work, _, item: when(work.tiles > 0, lambda: load(work, item)))
