"""The backward kernels' host side, and the split of a CTA into warp roles."""

from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.backward.finish import finish
from fmhatune_kernels.backward.prepare import prepare
from fmhatune_kernels.device.mask import seqlen_info
from fmhatune_kernels.device.scaling import scaling_of
from fmhatune_kernels.device.scheduler import make_scheduler_params
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.device.tma import TmaTensor, tma_view
from fmhatune_kernels.sm90.backward.consumer import Consumer
from fmhatune_kernels.sm90.backward.cta import (
    Cta,
    Params,
    is_balanced,
    make_scheduler,
    resident_and_streamed,
    tile_layout,
)
from fmhatune_kernels.sm90.backward.dq import accumulator_order
from fmhatune_kernels.sm90.backward.mainloop import run_freely
from fmhatune_kernels.sm90.backward.pingpong import run_in_pingpong
from fmhatune_kernels.sm90.backward.plan import Pass, Plan, Stages
from fmhatune_kernels.sm90.backward.producer import RESIDENT_WARP, STREAMING_WARP, run_resident_warp, run_streaming_warp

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


def _tma_tensor(plan: Pass, region: str, tensor: cute.Tensor) -> TmaTensor | None:
    if not getattr(plan.stages, region):
        return None
    layout = tile_layout(plan, region)
    rows, columns = cute.size(layout, mode=[0]), cute.size(layout, mode=[1])
    view = tma_view(tensor, columns, clipped=False)
    return TmaTensor(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), view, layout, (rows, columns)))


def _params(plan: Pass, given: Given, ctas: Int32) -> Params:
    tensors = (given.k, given.v, given.q, given.do) if plan.over_keys else (given.q, given.do, given.k, given.v)
    dk, dv = (given.dk_by_head, given.dv_by_head) if plan.config.heads == "one" else (given.dk, given.dv)
    seqlens = seqlen_info(plan.spec, given)
    resident, _ = resident_and_streamed(plan, seqlens)
    # The scheduler takes the work tiles from `q`, and from `k` the heads that they share.
    sides = given._replace(q=dk) if plan.over_keys else given
    pair_among = ctas if is_balanced(plan) and plan.persistent else None
    return Params(
        *(_tma_tensor(plan, region, tensor) for region, tensor in zip(Stages._fields, tensors, strict=True)),
        score_gradient=dk if plan.over_keys else given.dq,
        dv=dv if plan.has_dv else None,
        dq_accum=given.dq_accum if plan.adds_to_dq else None,
        lse_log2=given.lse_log2,
        delta=given.delta,
        scale=given.scale,
        scaling=scaling_of(plan.spec, given),
        seqlens=seqlens,
        heads=Int32(given.q.shape[2]),
        group=Int32(given.q.shape[2] // given.k.shape[2]),
        scheduler=make_scheduler_params(plan.spec, sides, resident, plan.resident_rows, pair_among),
    )


def _launch_pass(plan: Pass, given: Given, stream: Any) -> None:
    def attention_backward(params: Params) -> None:
        _run_warp_roles(Cta.create(plan, params))

    attention_backward.__name__ = "_".join(("backward", *plan.gradients))
    ctas = cutlass.max(given.sm_count, 1)
    params = _params(plan, given, ctas)
    cute.kernel(preprocess=False)(attention_backward)(params).launch(
        grid=(make_scheduler(plan, params).grid_clusters(ctas), 1, 1),
        block=(plan.threads, 1, 1),
        smem=plan.smem_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


def generate(plan: Plan) -> Any:
    """The plan's kernels with their host code, as a `cute.jit` function."""

    def launch(given: Given, stream: Any) -> None:
        prepare(plan.workspace, given, stream)
        for each in plan.passes:
            _launch_pass(each, given, stream)
        last = plan.passes[-1]
        finish(plan.workspace, given, stream, accumulator_order(last) if last.adds_to_dq else None)

    return entry_point(plan.spec, launch, plan.workspace.arguments)
