"""The Blackwell backward kernels' host side, and the split of a CTA into warp roles."""

from dataclasses import replace
from typing import Any

from cutlass import Float32, Int32, Uint8, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.backward.cta import Params
from fmhatune_kernels.backward.finish import finish
from fmhatune_kernels.backward.launches import launch_pass
from fmhatune_kernels.backward.loads import RESIDENT_WARP, STREAMING_WARP
from fmhatune_kernels.backward.prepare import prepare
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.sm100.backward import dq, load, mma, softmax
from fmhatune_kernels.sm100.backward.cta import Cta, tile_layout
from fmhatune_kernels.sm100.backward.plan import Pass, Plan
from fmhatune_kernels.sm100.pipeline import fence_after_sync, fence_before_sync
from fmhatune_kernels.sm100.plan import WARPS

_MMA_WARP = 2  # of the last warpgroup


def _initialize(cta: Cta) -> None:
    """Prefetches the tensor maps and initializes the mbarriers. One warp calls it."""
    with cute.arch.elect_one():
        for region, stages in cta.plan.stages._asdict().items():
            if stages:
                cpasync.prefetch_descriptor(getattr(cta.params, region).atom)
        for name, shape in cta.plan.pipelines.items():
            cta.pipeline(name).initialize(shape.full_arrivals, max(shape.empty_arrivals, 1))
        for warp in (STREAMING_WARP, RESIDENT_WARP):
            cute.arch.mbarrier_init(cta.tail_barrier(warp), 1)
    cute.arch.mbarrier_init_fence()


def _sync_cta() -> None:
    """Synchronizes every thread, and their accesses to tensor memory."""
    fence_before_sync()
    cute.arch.sync_threads()
    fence_after_sync()


def _set_registers(plan: Pass, role: str) -> None:
    if plan.registers:
        count = getattr(plan.registers, role)
        grows = count > plan.registers.launch
        (cute.arch.setmaxregister_increase if grows else cute.arch.setmaxregister_decrease)(count)


@cute.jit
def _run_issue_warps(cta: Cta, warp: Int32) -> None:
    if warp == _MMA_WARP:
        mma.run_mma_warp(cta)
    elif warp == STREAMING_WARP:
        load.run_streaming_warp(cta)
    elif warp == RESIDENT_WARP:
        load.run_resident_warp(cta)
    elif const_expr(cta.plan.over_keys):
        load.run_row_values_warp(cta)


@cute.jit
def _run_warp_roles(cta: Cta, warp: Int32) -> None:
    plan = cta.plan
    # ptxas keeps a value that comes out of a shuffle in a register. Any other it would work out again at each use.
    warpgroup = cute.arch.make_warp_uniform(warp >> 2)
    warp_in_group = cute.arch.make_warp_uniform(warp & (WARPS - 1))
    if warpgroup < plan.softmax_warpgroups:
        _set_registers(plan, "softmax")
        softmax.run_softmax_warps(cta, warpgroup, warp_in_group)
    elif warpgroup == plan.warpgroups - 1:
        _set_registers(plan, "issue")
        _run_issue_warps(cta, warp_in_group)
    elif const_expr(plan.adds_to_dq):
        _set_registers(plan, "dq")
        dq.run_dq_warps(cta, warp_in_group)


@cute.jit
def _run_cta(cta: Cta) -> None:
    """Allocates tensor memory, runs the warp roles, and frees it when all of them have finished."""
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 1:
        _initialize(cta)
    if warp == 0:
        cute.arch.alloc_tmem(cta.plan.tmem_columns, cta.tmem_address_slot)
        cute.arch.relinquish_tmem_alloc_permit()
    _sync_cta()
    tmem = cute.arch.retrieve_tmem_ptr(Float32, 16, cta.tmem_address_slot)
    # Not before the allocation: a CTA of the next pass could take the columns, and then wait for this launch to end.
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    _run_warp_roles(replace(cta, tmem=cute.arch.make_warp_uniform(Int32(tmem.toint()))), warp)
    _sync_cta()
    if warp == 0:
        cute.arch.dealloc_tmem(tmem, cta.plan.tmem_columns)


def _start_cta(plan: Pass, params: Params) -> None:
    _run_cta(Cta(plan, params, cute.arch.get_dyn_smem(Uint8, alignment=1024)))


def generate(plan: Plan) -> Any:
    """The plan's kernels with their host code, as a `cute.jit` function."""

    def launch(given: Given, stream: Any) -> None:
        prepare(plan.workspace, given, stream)
        for each in plan.passes:
            launch_pass(each, tile_layout, _start_cta, given, stream)
        last = plan.passes[-1]
        finish(plan.workspace, given, stream, dq.accumulator_order(last) if last.adds_to_dq else None)

    return entry_point(plan.spec, launch, plan.workspace.arguments)
