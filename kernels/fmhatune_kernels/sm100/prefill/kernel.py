"""The warp roles of the Blackwell prefill kernel.

Of the four issue warps, one deals the work and loads Q. If one warp issues both GEMMs, K and V have a load warp each.
If two do, one warp loads both.
"""

from functools import partial
from typing import Any

from cutlass import Int32, const_expr, cute

from fmhatune_kernels.device.branches import for_each
from fmhatune_kernels.device.ptx import wait_for_earlier_launches
from fmhatune_kernels.prefill.dealer import claim_from_counter, claim_in_turn, run_dealer
from fmhatune_kernels.prefill.gather import Tile, finish_gathers
from fmhatune_kernels.prefill.launches import generate_launches
from fmhatune_kernels.prefill.loads import KvLoader, KvSources, arrive, prefetch_q, run_load_warp, start_q
from fmhatune_kernels.sm100 import mma, softmax
from fmhatune_kernels.sm100.cta import Thread
from fmhatune_kernels.sm100.lifetime import initialize_pipelines, run_cta, set_registers
from fmhatune_kernels.sm100.plan import ROWS, WARPS
from fmhatune_kernels.sm100.prefill.cta import PrefillCta
from fmhatune_kernels.sm100.prefill.epilogue import finish_row, run_correction_warps
from fmhatune_kernels.sm100.prefill.plan import PrefillPlan


def _initialize(sources: KvSources, cta: PrefillCta) -> None:
    with cute.arch.elect_one():
        sources.prefetch_descriptors()
        initialize_pipelines(cta)
        cta.ring.initialize(reading_warps=cta.plan.warpgroups * WARPS - 1)  # all but the dealer
    cute.arch.mbarrier_init_fence()


def _tile(cta: PrefillCta, name: str, index: Any, rows: int, columns: int) -> Tile:
    return Tile(Int32(cta.smem_address(name, index).toint()), rows, columns)


def _load_q(cta: PrefillCta, index: Int32) -> None:
    """The GEMMs run on every Q stage, so one that has no row of the sequence is filled with zeros."""

    def load(q_stage: Int32) -> None:
        pipeline = cta.pipeline("Q", q_stage)
        pipeline.producer_acquire(index)
        start_q(cta.params, cta.ring.read(index), q_stage * ROWS, _tile(cta, "Q", q_stage, ROWS, cta.plan.padded_hd))
        finish_gathers()
        arrive(pipeline.full_barrier(index))

    prefetch_q(cta.params, cta.ring.read(index), cta.plan.config.tile_m)
    for_each(0, cta.plan.q_stages, load)


def _run_dealer_warp(cta: PrefillCta) -> None:
    claim = claim_from_counter if cta.plan.from_counter else claim_in_turn
    items = run_dealer(cta.ring, cta.params, claim, partial(_load_q, cta))
    for q_stage in range(cta.plan.q_stages):
        cta.pipeline("Q", q_stage).producer_tail(items)


def _run_load_warp(cta: PrefillCta, sources: KvSources, *names: str) -> None:
    plan, loaders = cta.plan, []
    for name in names:
        stage = _tile(cta, name, 0, plan.config.tile_n, plan.padded_hd if name == "K" else plan.padded_hd_v)
        loaders.append(KvLoader(plan.dealing, cta.params, sources, name == "V", cta.pipeline(name), stage))
    steps = run_load_warp(cta.ring, *loaders)
    for loader in loaders:
        loader.pipeline.producer_tail(steps)


@cute.jit
def _run_issue_warps(cta: PrefillCta, sources: KvSources, warp: Int32) -> None:
    if warp == 1:
        _run_dealer_warp(cta)
    elif const_expr(cta.plan.in_order):
        if warp == 0:
            _run_load_warp(cta, sources, "K")
        elif warp == 2:
            mma.run_mma_warp(cta, cta.for_each_work_tile)
        else:
            _run_load_warp(cta, sources, "V")
    elif warp == 0:
        _run_load_warp(cta, sources, "K", "V")
    elif warp == 2:
        mma.run_qk_mma_warp(cta, cta.for_each_work_tile)
    else:
        mma.run_pv_mma_warp(cta, cta.for_each_work_tile)


@cute.jit
def _run_warp_roles(sources: KvSources, cta: PrefillCta, warp: Int32) -> None:
    plan = cta.plan
    warpgroup = cute.arch.make_warp_uniform(warp >> 2)
    warp_in_group = cute.arch.make_warp_uniform(warp & (WARPS - 1))
    wait_for_earlier_launches()
    if warpgroup < plan.softmax_warpgroups:
        set_registers(plan, plan.config.softmax_registers)
        if cta.ring.wait(Int32(0)) > 0:  # With no item, the second warpgroup would wait for the first for ever.
            softmax.run_softmax_warps(cta, Thread(warpgroup, warp_in_group), cta.for_each_work_tile, finish_row)
    elif warpgroup == plan.warpgroups - 1:
        set_registers(plan, plan.issue_registers)
        _run_issue_warps(cta, sources, warp_in_group)
    else:
        set_registers(plan, plan.correction_registers)
        run_correction_warps(cta, Thread(Int32(0), warp_in_group))


def generate(plan: PrefillPlan) -> Any:
    """The plan's kernels with their host code, as a `cute.jit` function."""

    def run(params: Any, sources: KvSources) -> None:
        run_cta(PrefillCta.create(plan, params), partial(_initialize, sources), partial(_run_warp_roles, sources))

    return generate_launches(plan.dealing, (plan.padded_hd, plan.padded_hd_v), plan.threads, plan.smem_bytes, run)
