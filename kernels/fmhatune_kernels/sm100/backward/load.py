"""The load warps: one for the streamed tiles, one for the resident tiles, and one for each query's LSE and delta."""

from cutlass import Float32, Int32, cute

from fmhatune_kernels.backward import bulk, loads
from fmhatune_kernels.backward.cta import Step, resident_and_streamed
from fmhatune_kernels.backward.passes import FLOAT_BYTES
from fmhatune_kernels.backward.q_tiles import run_of
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm100.backward.cta import Cta

_STREAMED = ("streamed_score", "streamed_value")
_ROW_VALUES = ("lse_log2", "delta")


def row_values_offset(cta: Cta, name: str, step: Step) -> Int32:
    """Where a step's LSE or delta starts among the floats of the region "row_values"."""
    stage = cta.pipeline("row_values").stage(step.number)
    return (stage * len(_ROW_VALUES) + _ROW_VALUES.index(name)) * cta.plan.streamed_rows


def run_streaming_warp(cta: Cta) -> None:
    tail_loader = loads.tail_loader_of(cta, loads.STREAMING_WARP)
    _, streamed = resident_and_streamed(cta.plan, cta.params.seqlens)

    def load(work: Work, step: Step) -> None:
        at = Coord(step.tile * cta.plan.streamed_rows, step.head, work.at.batch)
        for region in _STREAMED:
            cta.pipeline(region).producer_acquire(step.number)
            loads.load_tile(cta, region, step.number, streamed, at, tail_loader)

    steps, _ = cta.for_each_work_tile(lambda work, first, _: cta.for_each_step(work, first, lambda at: load(work, at)))
    for region in _STREAMED:
        cta.pipeline(region).producer_tail(steps)


def run_resident_warp(cta: Cta) -> None:
    items = loads.run_resident_warp(cta)
    for region in ("resident_score", "resident_value"):
        if cta.is_released(region):
            cta.pipeline(region).producer_tail(items)


def run_row_values_warp(cta: Cta) -> None:
    pipeline, rows = cta.pipeline("row_values"), cta.plan.streamed_rows

    def load(step: Step) -> None:
        pipeline.producer_acquire(step.number)
        pipeline.producer_expect_tx(step.number, len(_ROW_VALUES) * rows * FLOAT_BYTES)
        for name in _ROW_VALUES:
            source = run_of(getattr(cta.params, name), step.q_tile, rows)
            target = cta.pointer("row_values", Float32) + row_values_offset(cta, name, step)
            with cute.arch.elect_one():
                bulk.load(source, target, rows * FLOAT_BYTES, pipeline.full_barrier(step.number))

    cta.for_each_work_tile(lambda work, first_step, _: cta.for_each_step(work, first_step, load))
