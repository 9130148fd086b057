"""The producer warp that loads the streamed tiles, with their LSE and delta."""

from cutlass import Float32, Int32, cute

from fmhatune_kernels.backward import bulk
from fmhatune_kernels.backward.cta import Step, resident_and_streamed
from fmhatune_kernels.backward.loads import STREAMING_WARP, load_tile, prefetch_tile, tail_loader_of
from fmhatune_kernels.backward.passes import FLOAT_BYTES
from fmhatune_kernels.backward.q_tiles import run_of
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm90.backward.cta import Cta

_ROW_VALUES = {"streamed_score": "lse_log2", "streamed_value": "delta"}  # by the region whose stage they arrive with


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
    plan, tail_loader = cta.plan, tail_loader_of(cta, STREAMING_WARP)
    _, streamed = resident_and_streamed(plan, cta.params.seqlens)

    def load_step(work: Work, step: Step) -> None:
        at = Coord(step.tile * plan.streamed_rows, step.head, work.at.batch)
        if plan.adds_to_dq:  # dQ leaves room for few stages, so a trip to device memory must start a step earlier.
            for region in _ROW_VALUES:
                prefetch_tile(cta, region, streamed, at)
        for region, row_values in _ROW_VALUES.items():
            cta.pipeline(region).producer_acquire(step.number)
            if plan.over_keys and (plan.needs_ds or row_values != "delta"):
                _load_row_values(cta, row_values, region, step)
            load_tile(cta, region, step.number, streamed, at, tail_loader)

    def load_work_tile(work: Work, first_step: Int32, _: Int32) -> None:
        cta.for_each_step(work, first_step, lambda step: load_step(work, step))

    cta.for_each_work_tile(load_work_tile)
