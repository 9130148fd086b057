"""The warp roles of the Hopper prefill kernel. The producer's warps deal the work and load Q, load K, and load V."""

from functools import partial
from typing import Any

from cutlass import Int32, cute

from fmhatune_kernels.device.branches import for_each, when
from fmhatune_kernels.device.ptx import wait_for_earlier_launches
from fmhatune_kernels.prefill.dealer import claim_from_counter, run_dealer
from fmhatune_kernels.prefill.gather import Tile, finish_gathers
from fmhatune_kernels.prefill.launches import generate_launches
from fmhatune_kernels.prefill.loads import KvLoader, KvSources, arrive, prefetch_q, run_load_warp, start_q
from fmhatune_kernels.sm90.prefill.consumer import PrefillCta, run_consumer
from fmhatune_kernels.sm90.prefill.plan import PrefillPlan

_WARPS = 4  # in a warpgroup
_LOAD_WARPS = 2


def _initialize(cta: PrefillCta, sources: KvSources) -> None:
    consumer_warps = _WARPS * cta.plan.warpgroups
    with cute.arch.elect_one():
        sources.prefetch_descriptors()
        cta.k_pipeline().initialize(consumer_warps)
        cta.v_pipeline().initialize(consumer_warps)
        for warpgroup in range(cta.plan.warpgroups):
            cta.q_pipeline(warpgroup).initialize(_WARPS)
        cta.ring.initialize(consumer_warps + _LOAD_WARPS)
    cute.arch.mbarrier_init_fence()


def _tile(cta: PrefillCta, offset: Any, rows: int, columns: int) -> Tile:
    return Tile(Int32(cta.smem.toint()) + offset, rows, columns)


def _load_q(cta: PrefillCta, index: Int32) -> None:
    plan = cta.plan

    def start(warpgroup: Int32) -> None:
        pipeline = cta.q_pipeline(warpgroup)
        offset = plan.q_offset + (warpgroup * plan.q_buffers + pipeline.stage(index)) * plan.q_bytes
        pipeline.producer_acquire(index)
        tile = _tile(cta, offset, plan.warpgroup_rows, plan.padded_hd)
        work, first_row = cta.ring.read(index), warpgroup * plan.warpgroup_rows
        when(work.first_row + first_row < work.rows, lambda: start_q(cta.params, work, first_row, tile))

    if plan.q_buffers == 1:
        prefetch_q(cta.params, cta.ring.read(index), plan.config.tile_m)
    for_each(0, plan.warpgroups, start)
    finish_gathers()
    for warpgroup in range(plan.warpgroups):
        arrive(cta.q_pipeline(warpgroup).full_barrier(index))


def _load_k(cta: PrefillCta, sources: KvSources) -> None:
    stage = _tile(cta, 0, cta.plan.config.tile_n, cta.plan.padded_hd)
    run_load_warp(cta.ring, KvLoader(cta.plan.dealing, cta.params, sources, False, cta.k_pipeline(), stage))


def _load_v(cta: PrefillCta, sources: KvSources) -> None:
    stage = _tile(cta, cta.plan.v_offset, cta.plan.config.tile_n, cta.plan.padded_hd_v)
    run_load_warp(cta.ring, KvLoader(cta.plan.dealing, cta.params, sources, True, cta.v_pipeline(), stage))


@cute.jit
def _run_warp_roles(cta: PrefillCta, sources: KvSources) -> None:
    plan = cta.plan
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 0:
        _initialize(cta, sources)
    cute.arch.sync_threads()
    wait_for_earlier_launches()
    if warp < _WARPS:
        cute.arch.setmaxregister_decrease(plan.producer_registers)
        if warp == 0:
            _load_k(cta, sources)
        elif warp == 1:
            _load_v(cta, sources)
        elif warp == 2:
            run_dealer(cta.ring, cta.params, claim_from_counter, partial(_load_q, cta))
    else:
        cute.arch.setmaxregister_increase(plan.consumer_registers)
        run_consumer(cta, (warp >> 2) - 1)


def generate(plan: PrefillPlan) -> Any:
    """The plan's kernels with their host code, as a `cute.jit` function."""

    def run_cta(params: Any, sources: KvSources) -> None:
        _run_warp_roles(PrefillCta.create(plan, params), sources)

    return generate_launches(plan.dealing, (plan.padded_hd, plan.padded_hd_v), plan.threads, plan.smem_bytes, run_cta)
