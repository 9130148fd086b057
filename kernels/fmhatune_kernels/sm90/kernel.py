"""The Hopper kernel's host side, and the split of a thread block into roles."""

from typing import Any

import cutlass
from cutlass import const_expr, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.device import scheduler
from fmhatune_kernels.device.mask import lengths_of
from fmhatune_kernels.device.overhang import overhang
from fmhatune_kernels.device.scaling import scaling_of
from fmhatune_kernels.device.sequences import tma_view
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.sm90.consumer import consume
from fmhatune_kernels.sm90.plan import Plan
from fmhatune_kernels.sm90.producer import serve_consumer, stream_keys_and_values
from fmhatune_kernels.sm90.storage import Arguments, Block, Mapped, scheduler_of, tile_layout

_WARPS = 4  # in a warpgroup


def _prepare(block: Block) -> None:
    arguments, plan = block.arguments, block.plan
    with cute.arch.elect_one():
        for mapped in (arguments.q, arguments.k, arguments.v):
            cpasync.prefetch_descriptor(mapped.atom)
        block.k_channel().initialize(_WARPS * plan.warpgroups)
        block.v_channel().initialize(_WARPS * plan.warpgroups)
        for warpgroup in range(plan.warpgroups):
            block.q_channel(warpgroup).initialize(_WARPS)
        if plan.spec.varlen:
            cute.arch.mbarrier_init(block.tail_barrier(), 1)
    cute.arch.mbarrier_init_fence()


def _meet(plan: Plan) -> None:
    if plan.config.ctas > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


@cute.jit
def _take_roles(block: Block) -> None:
    plan = block.plan
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 0:
        _prepare(block)
    _meet(plan)
    if warp < _WARPS:
        if const_expr(plan.reallocates):
            cute.arch.setmaxregister_decrease(plan.producer_registers)
        if warp == 0:
            stream_keys_and_values(block)
        elif warp <= plan.warpgroups:
            serve_consumer(block, warp - 1)
    else:
        if const_expr(plan.reallocates):
            cute.arch.setmaxregister_increase(plan.consumer_registers)
        consume(block, (warp >> 2) - 1)


def _map(plan: Plan, op: Any, tensor: cute.Tensor, rows: int, ctas: int = 1) -> Mapped:
    by_head = tma_view(tensor, plan.width, clipped=False)
    box = (rows, plan.width)
    atom, coordinates = cpasync.make_tiled_tma_atom(op, by_head, tile_layout(plan, *box), box, num_multicast=ctas)
    return Mapped(atom, coordinates)


def generate(plan: Plan) -> Any:
    config = plan.config

    @cute.kernel
    def attention(arguments: Arguments) -> None:
        _take_roles(Block.create(plan, arguments))

    def launch(given: Given, stream: Any) -> None:
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        share = cpasync.CopyBulkTensorTileG2SMulticastOp() if config.ctas > 1 else load
        lengths = lengths_of(plan.spec, given)
        resident = cutlass.max(given.sm_count * plan.blocks_per_sm // config.ctas, 1)
        deal_to = resident if plan.spec.causal and plan.persistent else None
        extent = scheduler.measure(given.q, given.k, lengths.queries, plan.span, deal_to)
        arguments = Arguments(
            q=_map(plan, load, given.q, plan.rows),
            k=_map(plan, share, given.k, config.tile_n, config.ctas),
            v=_map(plan, share, given.v, config.tile_n, config.ctas),
            o=_map(plan, store, given.o, plan.rows),
            output=given.o,
            lse=given.lse,
            scaling=scaling_of(plan.spec, given),
            store_lse=given.store_lse,
            lengths=lengths,
            overhang=overhang(lengths.queries.rows, lengths.keys.rows, plan.span, plan.rows, plan.config.tile_n),
            extent=extent,
        )
        attention(arguments).launch(
            grid=(scheduler_of(plan, arguments).grid(resident) * config.ctas, 1, 1),
            cluster=(config.ctas, 1, 1) if config.ctas > 1 else None,
            block=(plan.threads, 1, 1),
            smem=plan.smem_bytes,
            min_blocks_per_mp=plan.max_blocks_per_sm,
            stream=stream,
        )

    return entry_point(plan.spec, launch)
