"""The Blackwell kernel's host side, and the split of a thread block into roles."""

from dataclasses import replace
from typing import Any

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.device import scheduler
from fmhatune_kernels.device.mask import lengths_of
from fmhatune_kernels.device.scaling import scaling_of
from fmhatune_kernels.device.sequences import tma_view
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.sm100 import correction, epilogue, load, mma, softmax
from fmhatune_kernels.sm100.channel import fence_after_sync, fence_before_sync
from fmhatune_kernels.sm100.layouts import cta_group
from fmhatune_kernels.sm100.plan import ROWS, WARPS, Plan
from fmhatune_kernels.sm100.storage import Arguments, Block, Mapped, Seat, box_layout, make_scheduler


def _prepare(block: Block) -> None:
    arguments = block.arguments
    with cute.arch.elect_one():
        for mapped in (arguments.q, arguments.k, arguments.v, arguments.o):
            cpasync.prefetch_descriptor(mapped.atom)
        for ring in block.plan.rings:
            for tile in range(ring.copies):
                block.channel(ring.name, tile).initialize(ring.fill, ring.free)
        if block.plan.spec.varlen:
            cute.arch.mbarrier_init(block.tail_barrier(), 1)
    cute.arch.mbarrier_init_fence()


def _meet(plan: Plan) -> None:
    """Every thread of the block, or of the pair."""
    fence_before_sync()
    if plan.ctas > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    fence_after_sync()


def _set_registers(plan: Plan, count: int) -> None:
    if count > plan.launch_registers:
        cute.arch.setmaxregister_increase(count)
    else:
        cute.arch.setmaxregister_decrease(count)


@cute.jit
def _issue(block: Block, warp: Int32) -> None:
    if warp == 0:
        load.load_queries_and_keys(block)
    elif warp == 1:
        load.load_values(block)
    elif block.rank == 0:
        if warp == 2:
            mma.issue_scores(block)
        else:
            mma.issue_output(block)


@cute.jit
def _take_roles(block: Block, warp: Int32) -> None:
    plan, row = block.plan, cute.arch.thread_idx()[0] & (ROWS - 1)
    # Values that come out of a shuffle are kept. Otherwise the compiler works them out again at each use.
    warpgroup, place = cute.arch.make_warp_uniform(warp >> 2), cute.arch.make_warp_uniform(warp & (WARPS - 1))
    if warpgroup < plan.softmax_warpgroups:
        _set_registers(plan, plan.config.softmax_registers)
        softmax.compute_weights(block, Seat(warpgroup, place, row))
        if const_expr(not plan.has_correction):
            epilogue.await_slab()
    elif warpgroup == plan.warpgroups - 1:
        _set_registers(plan, plan.issue_registers)
        _issue(block, place)
    elif const_expr(plan.has_correction):
        _set_registers(plan, plan.correction_registers)
        correction.correct(block, Seat(Int32(0), place, row))
        epilogue.await_slab()


@cute.jit
def _run(block: Block) -> None:
    plan, warp = block.plan, cute.arch.make_warp_uniform(cute.arch.warp_idx())
    paired, holder = plan.ctas > 1, cute.recast_ptr(block.address("tmem address"), dtype=cutlass.Int32)
    if warp == 1:
        _prepare(block)
    if const_expr(paired):
        _meet(plan)  # A pair allocates together, and only once both blocks have started.
    if warp == 0:
        cute.arch.alloc_tmem(plan.tmem_columns, holder, is_two_cta=paired)
        cute.arch.relinquish_tmem_alloc_permit(is_two_cta=paired)
    _meet(plan)
    tmem = cute.arch.retrieve_tmem_ptr(Float32, 16, holder)
    _take_roles(replace(block, tmem=tmem), warp)
    _meet(plan)
    if warp == 0:
        cute.arch.dealloc_tmem(tmem, plan.tmem_columns, is_two_cta=paired)


def _map(plan: Plan, name: str, op: Any, tensor: cute.Tensor) -> Mapped:
    by_head = tma_view(tensor, plan.width, clipped=plan.spec.varlen and name == "O")
    layout = box_layout(plan, name)
    box = (cute.size(layout, mode=[0]), cute.size(layout, mode=[1]))
    atom, coordinates = cpasync.make_tiled_tma_atom(op, by_head, layout, box)
    return Mapped(atom, coordinates)


def generate(plan: Plan) -> Any:
    @cute.kernel
    def attention(arguments: Arguments) -> None:
        _run(Block.create(plan, arguments))

    def launch(given: Given, stream: Any) -> None:
        fetch, lengths = cpasync.CopyBulkTensorTileG2SOp(cta_group(plan.ctas)), lengths_of(plan.spec, given)
        resident = cutlass.max(given.sm_count // plan.ctas, 1) * plan.blocks_per_sm
        deal_to = resident if plan.spec.causal and plan.persistent else None
        arguments = Arguments(
            q=_map(plan, "Q", fetch, given.q),
            k=_map(plan, "K", fetch, given.k),
            v=_map(plan, "V", fetch, given.v),
            o=_map(plan, "O", cpasync.CopyBulkTensorTileS2GOp(), given.o),
            lse=given.lse,
            scaling=scaling_of(plan.spec, given),
            store_lse=given.store_lse,
            lengths=lengths,
            extent=scheduler.measure(given.q, given.k, lengths.queries, plan.span, deal_to),
        )
        attention(arguments).launch(
            grid=(make_scheduler(plan, arguments).grid(resident) * plan.ctas, 1, 1),
            block=(plan.threads, 1, 1),
            cluster=(plan.ctas, 1, 1) if plan.ctas > 1 else None,
            smem=plan.smem_bytes,
            min_blocks_per_mp=plan.max_blocks_per_sm,
            stream=stream,
        )

    return entry_point(plan.spec, launch)
