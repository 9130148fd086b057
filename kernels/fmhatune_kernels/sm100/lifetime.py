"""What a CTA does before and after its warp roles."""

from dataclasses import replace

import cutlass
from cutlass import Float32, const_expr, cute

from fmhatune_kernels.sm100.cta import Cta
from fmhatune_kernels.sm100.pipeline import fence_after_sync, fence_before_sync
from fmhatune_kernels.sm100.plan import Plan


def initialize_pipelines(cta: Cta) -> None:
    """One thread calls it."""
    for shape in cta.plan.pipelines:
        for q_stage in range(shape.copies):
            cta.pipeline(shape.name, q_stage).initialize(shape.full_arrivals, shape.empty_arrivals)


def _sync_cluster(plan: Plan) -> None:
    """Synchronizes every thread of the CTA or the pair, and their accesses to tensor memory."""
    fence_before_sync()
    if plan.ctas > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    fence_after_sync()


def set_registers(plan: Plan, count: int) -> None:
    if count > plan.launch_registers:
        cute.arch.setmaxregister_increase(count)
    else:
        cute.arch.setmaxregister_decrease(count)


@cute.jit
def run_cta(cta: Cta, initialize: cutlass.Constexpr, run_warp_roles: cutlass.Constexpr) -> None:
    """Allocates tensor memory, runs the warp roles, and frees it when all of them have finished."""
    plan, warp = cta.plan, cute.arch.make_warp_uniform(cute.arch.warp_idx())
    paired = plan.ctas > 1
    tmem_address = cute.recast_ptr(cta.smem_address("tmem address"), dtype=cutlass.Int32)
    if warp == 1:
        initialize(cta)
    if const_expr(paired):
        _sync_cluster(plan)  # A pair allocates together, and only once both CTAs have started.
    if warp == 0:
        cute.arch.alloc_tmem(plan.tmem_columns, tmem_address, is_two_cta=paired)
        cute.arch.relinquish_tmem_alloc_permit(is_two_cta=paired)
    _sync_cluster(plan)
    tmem = cute.arch.retrieve_tmem_ptr(Float32, 16, tmem_address)
    run_warp_roles(replace(cta, tmem=tmem), warp)
    _sync_cluster(plan)
    if warp == 0:
        cute.arch.dealloc_tmem(tmem, plan.tmem_columns, is_two_cta=paired)
