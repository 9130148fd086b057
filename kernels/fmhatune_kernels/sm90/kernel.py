"""The Hopper kernel's host side, and the split of a CTA into warp roles."""

from typing import Any

import cutlass
from cutlass import const_expr, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.device.mask import seqlen_info
from fmhatune_kernels.device.ptx import let_next_launch_start, wait_for_earlier_launches
from fmhatune_kernels.device.scaling import scaling_of
from fmhatune_kernels.device.scheduler import make_scheduler_params, rounds_to_repeat
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.device.tile_order import overhang
from fmhatune_kernels.device.tma import TmaTensor, tma_view
from fmhatune_kernels.sm90.cta import Cta, Params, make_scheduler, q_or_o_layout, smem_layout
from fmhatune_kernels.sm90.mainloop import run_consumer
from fmhatune_kernels.sm90.plan import Plan
from fmhatune_kernels.sm90.producer import run_kv_warp, run_o_warp, run_q_warp
from fmhatune_kernels.sm90.softmax import fp16_headroom

_WARPS = 4  # in a warpgroup


def _initialize(cta: Cta) -> None:
    """Prefetches the tensor maps and initializes the mbarriers. One warp calls it."""
    params, plan = cta.params, cta.plan
    with cute.arch.elect_one():
        for tensor in (params.q, params.k, params.v):
            cpasync.prefetch_descriptor(tensor.atom)
        cta.k_pipeline().initialize(_WARPS * plan.warpgroups)
        if not plan.joint_stages:
            cta.v_pipeline().initialize(_WARPS * plan.warpgroups)
        for warpgroup in range(plan.warpgroups):
            cta.q_pipeline(warpgroup).initialize(_WARPS)
            if plan.stages_o:
                cta.o_pipeline(warpgroup).initialize(_WARPS)
        if plan.spec.varlen:
            cute.arch.mbarrier_init(cta.v_tail_barrier(), 1)
    cute.arch.mbarrier_init_fence()


def _sync_cluster(plan: Plan) -> None:
    if plan.config.ctas > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


@cute.jit
def _run_warp_roles(cta: Cta) -> None:
    """Warpgroup 0 is the producer: the KV warp, a Q warp for each consumer, and the O warp if O is staged."""
    plan = cta.plan
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 0:
        _initialize(cta)
    _sync_cluster(plan)
    wait_for_earlier_launches()
    let_next_launch_start()
    if warp < _WARPS:
        if const_expr(plan.reallocates_registers):
            cute.arch.setmaxregister_decrease(plan.producer_registers)
        if warp == 0:
            run_kv_warp(cta)
        elif warp <= plan.warpgroups:
            run_q_warp(cta, warp - 1)
        elif const_expr(plan.stages_o):
            run_o_warp(cta)
    else:
        if const_expr(plan.reallocates_registers):
            cute.arch.setmaxregister_increase(plan.consumer_registers)
        run_consumer(cta, (warp >> 2) - 1)


def _tma_tensor(op: Any, tensor: cute.Tensor, layout: cute.ComposedLayout, ctas: int = 1) -> TmaTensor:
    """The tensor as TMA copies it to or from one tile of shared memory, which has the `layout`."""
    rows, columns = cute.size(layout, mode=[0]), cute.size(layout, mode=[1])
    view = tma_view(tensor, columns, clipped=False)
    atom, coordinates = cpasync.make_tiled_tma_atom(op, view, layout, (rows, columns), num_multicast=ctas)
    return TmaTensor(atom, coordinates)


def generate(plan: Plan) -> Any:
    """The plan's kernel with its host code, as a `cute.jit` function."""
    config = plan.config

    @cute.kernel
    def attention(params: Params) -> None:
        _run_warp_roles(Cta.create(plan, params))

    def launch(given: Given, stream: Any) -> None:
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        kv_load = cpasync.CopyBulkTensorTileG2SMulticastOp() if config.ctas > 1 else load
        seqlens = seqlen_info(plan.spec, given)
        queries, keys = seqlens.queries, seqlens.keys
        resident_clusters = cutlass.max(given.sm_count * plan.ctas_per_sm // config.ctas, 1)
        pair_among = resident_clusters if plan.spec.causal and plan.persistent else None
        scheduler_params = make_scheduler_params(plan.spec, given, queries, plan.cluster_tile_m, pair_among)
        repeat = rounds_to_repeat(scheduler_params, resident_clusters) if plan.rotates_tiles else None
        params = Params(
            q=_tma_tensor(load, given.q, q_or_o_layout(plan, plan.padded_hd)),
            k=_tma_tensor(kv_load, given.k, smem_layout(plan, config.tile_n, plan.padded_hd), config.ctas),
            v=_tma_tensor(kv_load, given.v, smem_layout(plan, config.tile_n, plan.padded_hd_v), config.ctas),
            o=_tma_tensor(store, given.o, q_or_o_layout(plan, plan.padded_hd_v)),
            o_gmem=given.o,
            lse=given.lse,
            scaling=scaling_of(plan.spec, given),
            store_lse=given.store_lse,
            headroom=fp16_headroom(keys.rows) if plan.speculative and plan.spec.dtype == "fp16" else None,
            seqlens=seqlens,
            overhang=overhang(queries.rows, keys.rows, plan.cluster_tile_m, plan.warpgroup_rows, config.tile_n),
            scheduler=scheduler_params,
            by_rounds_to_repeat=None if repeat is None else cute.FastDivmodDivisor(repeat),
            sinks=given.sinks,
        )
        attention(params).launch(
            grid=(make_scheduler(plan, params).grid_clusters(resident_clusters) * config.ctas, 1, 1),
            cluster=(config.ctas, 1, 1) if config.ctas > 1 else None,
            block=(plan.threads, 1, 1),
            smem=plan.smem_bytes,
            min_blocks_per_mp=plan.max_ctas_per_sm,
            stream=stream,
            use_pdl=True,
        )

    return entry_point(plan.spec, launch)
