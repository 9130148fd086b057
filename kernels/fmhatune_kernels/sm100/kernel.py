"""The Blackwell kernel's host side, and the split of a CTA into warp roles."""

from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.device.mask import seqlen_info
from fmhatune_kernels.device.scaling import scaling_of
from fmhatune_kernels.device.scheduler import make_scheduler_params
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.device.tma import TmaTensor, tma_view
from fmhatune_kernels.sm100 import correction, epilogue, load, mma, softmax
from fmhatune_kernels.sm100.cta import Cta, Params, Thread, make_scheduler, tma_box_layout
from fmhatune_kernels.sm100.gemm import cta_group
from fmhatune_kernels.sm100.lifetime import initialize_pipelines, run_cta, set_registers
from fmhatune_kernels.sm100.plan import WARPS, Plan
from fmhatune_kernels.sm100.work_tiles import for_each_work_tile


def _initialize(cta: Cta) -> None:
    """Prefetches the tensor maps and initializes the mbarriers. One warp calls it."""
    params = cta.params
    with cute.arch.elect_one():
        for tensor in (params.q, params.k, params.v, params.o):
            cpasync.prefetch_descriptor(tensor.atom)
        initialize_pipelines(cta)
        if cta.plan.spec.varlen:
            cute.arch.mbarrier_init(cta.v_tail_barrier(), 1)
    cute.arch.mbarrier_init_fence()


@cute.jit
def _run_issue_warps(cta: Cta, warp: Int32) -> None:
    """The last warpgroup: two warps issue the loads, and in the leader one or two more issue the GEMMs."""
    if warp == 0:
        load.run_qk_load_warp(cta)
    elif warp == 1:
        load.run_v_load_warp(cta)
    elif cta.rank == 0:
        if const_expr(cta.plan.in_order):
            if warp == 2:
                mma.run_mma_warp(cta, partial(for_each_work_tile, cta))
        elif warp == 2:
            mma.run_qk_mma_warp(cta, partial(for_each_work_tile, cta))
        else:
            mma.run_pv_mma_warp(cta, partial(for_each_work_tile, cta))


@cute.jit
def _run_warp_roles(cta: Cta, warp: Int32) -> None:
    plan = cta.plan
    # ptxas keeps a value that comes out of a shuffle in a register. Any other it would work out again at each use.
    warpgroup = cute.arch.make_warp_uniform(warp >> 2)
    warp_in_group = cute.arch.make_warp_uniform(warp & (WARPS - 1))
    if warpgroup < plan.softmax_warpgroups:
        set_registers(plan, plan.config.softmax_registers)
        softmax.run_softmax_warps(cta, Thread(warpgroup, warp_in_group), partial(for_each_work_tile, cta))
        if const_expr(not plan.has_correction):
            epilogue.wait_for_staging_buffer()
    elif warpgroup == plan.warpgroups - 1:
        set_registers(plan, plan.issue_registers)
        _run_issue_warps(cta, warp_in_group)
    elif const_expr(plan.has_correction):
        set_registers(plan, plan.correction_registers)
        correction.run_correction_warps(cta, Thread(Int32(0), warp_in_group))
        epilogue.wait_for_staging_buffer()


def _tma_tensor(plan: Plan, name: str, op: Any, tensor: cute.Tensor) -> TmaTensor:
    padded_hd = plan.padded_hd if name in ("Q", "K") else plan.padded_hd_v
    view = tma_view(tensor, padded_hd, clipped=plan.spec.varlen and name == "O")
    layout = tma_box_layout(plan, name)
    box = (cute.size(layout, mode=[0]), cute.size(layout, mode=[1]))
    atom, coordinates = cpasync.make_tiled_tma_atom(op, view, layout, box)
    return TmaTensor(atom, coordinates)


def generate(plan: Plan) -> Any:
    """The plan's kernel with its host code, as a `cute.jit` function."""

    @cute.kernel
    def attention(params: Params) -> None:
        run_cta(Cta.create(plan, params), _initialize, _run_warp_roles)

    def launch(given: Given, stream: Any) -> None:
        tma_load = cpasync.CopyBulkTensorTileG2SOp(cta_group(plan.ctas))
        seqlens = seqlen_info(plan.spec, given)
        resident_clusters = cutlass.max(given.sm_count // plan.ctas, 1) * plan.ctas_per_sm
        pair_among = resident_clusters if plan.spec.causal and plan.persistent else None
        params = Params(
            q=_tma_tensor(plan, "Q", tma_load, given.q),
            k=_tma_tensor(plan, "K", tma_load, given.k),
            v=_tma_tensor(plan, "V", tma_load, given.v),
            o=_tma_tensor(plan, "O", cpasync.CopyBulkTensorTileS2GOp(), given.o),
            o_gmem=given.o,
            lse=given.lse,
            scaling=scaling_of(plan.spec, given),
            store_lse=given.store_lse,
            seqlens=seqlens,
            scheduler=make_scheduler_params(plan.spec, given, seqlens.queries, plan.cluster_tile_m, pair_among),
            sinks=given.sinks,
        )
        attention(params).launch(
            grid=(make_scheduler(plan, params).grid_clusters(resident_clusters) * plan.ctas, 1, 1),
            block=(plan.threads, 1, 1),
            cluster=(plan.ctas, 1, 1) if plan.ctas > 1 else None,
            smem=plan.smem_bytes,
            min_blocks_per_mp=plan.max_ctas_per_sm,
            stream=stream,
        )

    return entry_point(plan.spec, launch)
