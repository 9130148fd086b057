"""The loads of a pass's tiles by TMA. `cta` is an architecture's own `BaseCta`."""

from typing import Any

from cutlass import Int32, cute

from fmhatune_kernels.backward.cta import resident_and_streamed
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device.branches import either, when
from fmhatune_kernels.device.sequences import Coord, Sequences
from fmhatune_kernels.device.v_tail import VTailLoader

STREAMING_WARP, RESIDENT_WARP = 0, 1


def tail_loader_of(cta: Any, warp: int) -> Any:
    """A packed sequence's last tile runs on into the next sequence, whose NaN must not spread: the warp zeroes it."""
    return VTailLoader.create(cta.tail_barrier(warp)) if cta.plan.spec.varlen else None


def prefetch_tile(cta: Any, region: str, sequences: Sequences, at: Coord) -> None:
    """Has TMA bring the tile that starts at `at` into the L2."""
    tensor = getattr(cta.params, region)
    cute.prefetch(tensor.atom, tensor.partition(sequences.for_tma_load(at), cta.tiles(region))[1])


def load_tile(cta: Any, region: str, item: Int32, sequences: Sequences, at: Coord, tail_loader: Any) -> None:
    """Fills a stage, which the caller has acquired, with the tile that starts at `at`."""
    tensor, pipeline, tiles = getattr(cta.params, region), cta.pipeline(region), cta.tiles(region)
    stages, gmem = tensor.partition(sequences.for_tma_load(at), tiles)
    tile = tiles[None, None, pipeline.stage(item)]

    def copy(barrier: cute.Pointer) -> None:
        cute.copy(tensor.atom, gmem, stages[None, pipeline.stage(item)], tma_bar_ptr=barrier)

    def load_whole() -> None:
        pipeline.producer_expect_tx(item, cute.size(tile) * tile.element_type.width // 8)
        copy(pipeline.full_barrier(item))

    if tail_loader is None:
        load_whole()
        return
    rows = sequences.length(at.batch) - at.row
    either(
        rows < cute.size(tile, mode=[0]),
        lambda: tail_loader.load(copy, tile, rows, pipeline.full_barrier(item)),
        load_whole,
    )


def run_resident_warp(cta: Any) -> Int32:
    """Loads the resident tiles of each work tile that has a step, and returns how many those were."""
    plan, tail_loader = cta.plan, tail_loader_of(cta, RESIDENT_WARP)
    resident, _ = resident_and_streamed(plan, cta.params.seqlens)
    # In the order in which their stages come free. The value tensor is last read by a step's second GEMM.
    regions = ["resident_value", "resident_score"] if plan.needs_ds else ["resident_score"]
    regions.sort(key=lambda region: -cta.pipeline(region).stages)

    def load(work: Work, item: Int32) -> None:
        at = work.at._replace(head=cta.kv_head(work.at.head)) if plan.over_keys else work.at
        for region in regions:
            # An only stage is released just before it is needed again: too late for a trip to device memory.
            if plan.persistent and cta.pipeline(region).stages == 1:
                prefetch_tile(cta, region, resident, at)
        for region in regions:
            cta.pipeline(region).producer_acquire(item)
            load_tile(cta, region, item, resident, at, tail_loader)

    _, items = cta.for_each_work_tile(lambda work, _, item: when(work.tiles > 0, lambda: load(work, item)))
    return items
