"""The decode kernel's host side: up to three launches, which append, attend and combine."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from fmhatune_kernels.decode.combine import run_combine
from fmhatune_kernels.decode.consumer import run_consumer
from fmhatune_kernels.decode.cta import Cta
from fmhatune_kernels.decode.loader import run_loader
from fmhatune_kernels.decode.plan import Plan, workspace
from fmhatune_kernels.decode.work import Params, Work, share_size, tiles_and_cost
from fmhatune_kernels.device.append import launch_append
from fmhatune_kernels.device.branches import either, when
from fmhatune_kernels.device.cache import Divisor, cache_of, scales_of
from fmhatune_kernels.device.ptx import (
    LANES,
    address_of,
    divide,
    let_next_launch_start,
    prefetch_line,
    store,
    wait_for_earlier_launches,
)
from fmhatune_kernels.device.scaling import scaling_of
from fmhatune_kernels.device.signature import entry_point_for
from fmhatune_kernels.signature import cache_signature

_CLEAR_THREADS = 512


def _await_lengths(cta: Cta) -> None:
    """Waits until the lengths may be read. Meanwhile they and the page table are fetched into the L2."""
    cache = cta.params.cache
    work = cta.work
    line = (cute.arch.thread_idx()[0] * cta.params.shares + work.share) * work.kv_heads + work.kv_head
    for tensor in (cache.lengths, cache.starts_q, cache.page_table):
        prefetch_line(tensor, line)
    wait_for_earlier_launches()


def _run_warp_roles(cta: Cta) -> None:
    config, thread = cta.plan.config, cute.arch.thread_idx()[0]
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    when(thread == 0, lambda: cta.pipeline.initialize_for(LANES * config.loaders, config.warps))
    cute.arch.sync_threads()
    # With no lengths to read, the work is dealt while the launch before this one ends.
    when(cta.params.cache.has_device_lengths, lambda: _await_lengths(cta))
    let_next_launch_start()  # Only now, since the combine reads the lengths as soon as it starts.
    either(warp < config.warps, lambda: run_consumer(cta, warp), lambda: run_loader(cta, warp - config.warps))
    wait_for_earlier_launches()  # A CTA with no work must not let what follows overtake them either.


def _clear_counters(counters: cute.Tensor) -> None:
    let_next_launch_start()
    wait_for_earlier_launches()
    index = cute.arch.block_idx()[0] * _CLEAR_THREADS + cute.arch.thread_idx()[0]
    when(index < cute.size(counters), lambda: store("global", address_of(counters) + Int64(4 * index), Int32(0)))


def _params(plan: Plan, given: Any) -> Params:
    spec, kv_heads = plan.spec, given.k.shape[2]
    k_scale, v_scale = scales_of(spec, given)
    return Params(
        cache=cache_of(given),
        q=given.q,
        o=given.o,
        lse=given.lse,
        store_lse=given.store_lse,
        scaling=scaling_of(spec, given),
        left=given.left,
        right=given.right,
        group=Divisor.of(given.q.shape[2] // kv_heads),
        shares=cutlass.max(given.sm_count * plan.config.ctas_per_sm // kv_heads, 1),
        partials=given.partials,
        counters=given.counters if plan.config.combine == "last" else None,
        sinks=given.sinks,
        k_scale=k_scale,
        v_scale=v_scale,
    )


def _may_split(plan: Plan, params: Params) -> Boolean:
    """False if the host knows the lengths, and every share is made of whole work tiles."""
    cache = params.cache
    tiles, cost = tiles_and_cost(plan, params, cache.rows, cache.capacity + cache.appended)
    total = Int64(cache.sequences) * Int64(tiles) * Int64(cost)
    size = share_size(plan, params, total)
    uneven = divide(size, cost) * Int64(cost) != size
    return (params.shares > 1) & (cache.has_device_lengths | uneven)


def generate(plan: Plan) -> Any:
    """The plan's kernels with their host code, as a `cute.jit` function."""
    config = plan.config

    @cute.kernel
    def decode(params: Params) -> None:
        _run_warp_roles(Cta.create(plan, params))

    @cute.kernel
    def combine(params: Params) -> None:
        let_next_launch_start()
        run_combine(Work(plan, params, "global.cg"))

    @cute.kernel
    def clear(counters: cute.Tensor) -> None:
        _clear_counters(counters)

    def launch(given: Any, stream: Any) -> None:
        params = _params(plan, given)
        grid, may_split = (given.k.shape[2], params.shares, 1), _may_split(plan, params)
        order = {"stream": stream, "use_pdl": config.pdl}
        launch_append(plan.spec, params.cache, given, stream, config.pdl)
        if config.combine == "last":
            blocks = (cute.size(given.counters) + _CLEAR_THREADS - 1) // _CLEAR_THREADS
            when(
                may_split,
                lambda: clear(given.counters).launch(grid=(blocks, 1, 1), block=(_CLEAR_THREADS, 1, 1), **order),
            )
        decode(params).launch(
            grid=grid, block=(plan.threads, 1, 1), smem=plan.smem_bytes, min_blocks_per_mp=config.ctas_per_sm, **order
        )
        if config.combine == "launch":
            when(
                may_split, lambda: combine(params).launch(grid=grid, block=(LANES * plan.combine_warps, 1, 1), **order)
            )

    return entry_point_for((*cache_signature(plan.spec), *workspace(plan)), launch)
