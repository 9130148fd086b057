"""The backward kernels' host side, and the split of a CTA into warp roles."""

from typing import Any

from cutlass import cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.backward.cta import Params
from fmhatune_kernels.backward.finish import finish
from fmhatune_kernels.backward.launches import launch_pass
from fmhatune_kernels.backward.loads import RESIDENT_WARP, STREAMING_WARP, run_resident_warp
from fmhatune_kernels.backward.prepare import prepare
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.sm90.backward.consumer import Consumer
from fmhatune_kernels.sm90.backward.cta import Cta, tile_layout
from fmhatune_kernels.sm90.backward.dq import accumulator_order
from fmhatune_kernels.sm90.backward.mainloop import run_freely
from fmhatune_kernels.sm90.backward.pingpong import run_in_pingpong
from fmhatune_kernels.sm90.backward.plan import Pass, Plan
from fmhatune_kernels.sm90.backward.producer import run_streaming_warp

_WARPS = 4  # in a warpgroup


def _initialize(cta: Cta) -> None:
    """Prefetches the tensor maps and initializes the mbarriers. One warp calls it."""
    with cute.arch.elect_one():
        for region, stages in cta.plan.stages._asdict().items():
            if stages:
                cpasync.prefetch_descriptor(getattr(cta.params, region).atom)
                cta.pipeline(region).initialize(_WARPS * cta.plan.warpgroups)
        for warp in (STREAMING_WARP, RESIDENT_WARP):
            cute.arch.mbarrier_init(cta.tail_barrier(warp), 1)
    cute.arch.mbarrier_init_fence()


def _run_consumer(consumer: Consumer) -> None:
    if consumer.plan.pingpong:
        run_in_pingpong(consumer)
    else:
        run_freely(consumer)


@cute.jit
def _run_warp_roles(cta: Cta) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 0:
        _initialize(cta)
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    if warp < _WARPS:
        cute.arch.setmaxregister_decrease(cta.plan.producer_registers)
        if warp == STREAMING_WARP:
            run_streaming_warp(cta)
        elif warp == RESIDENT_WARP:
            run_resident_warp(cta)
    else:
        cute.arch.setmaxregister_increase(cta.plan.consumer_registers)
        _run_consumer(Consumer(cta, warp - _WARPS))


def _start_cta(plan: Pass, params: Params) -> None:
    _run_warp_roles(Cta.create(plan, params))


def generate(plan: Plan) -> Any:
    """The plan's kernels with their host code, as a `cute.jit` function."""

    def launch(given: Given, stream: Any) -> None:
        prepare(plan.workspace, given, stream)
        for each in plan.passes:
            launch_pass(each, tile_layout, _start_cta, given, stream)
        last = plan.passes[-1]
        finish(plan.workspace, given, stream, accumulator_order(last) if last.adds_to_dq else None)

    return entry_point(plan.spec, launch, plan.workspace.arguments)
