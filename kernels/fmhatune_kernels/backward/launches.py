"""The host side of a pass: its parameters and its launch."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.backward.cta import Params, make_scheduler, resident_and_streamed
from fmhatune_kernels.backward.passes import Stages
from fmhatune_kernels.device.mask import seqlen_info
from fmhatune_kernels.device.scaling import scaling_of
from fmhatune_kernels.device.scheduler import make_scheduler_params
from fmhatune_kernels.device.tma import TmaTensor, tma_view

TileLayout = Callable[[Any, str], cute.ComposedLayout]  # of one stage of a pass's region, as (rows, columns)


def _tma_tensor(plan: Any, tile_layout: TileLayout, region: str, tensor: cute.Tensor) -> TmaTensor | None:
    if not getattr(plan.stages, region):
        return None
    layout = tile_layout(plan, region)
    rows, columns = cute.size(layout, mode=[0]), cute.size(layout, mode=[1])
    view = tma_view(tensor, columns, clipped=False)
    return TmaTensor(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), view, layout, (rows, columns)))


def _params(plan: Any, tile_layout: TileLayout, given: Any, ctas: Int32) -> Params:
    tensors = (given.k, given.v, given.q, given.do) if plan.over_keys else (given.q, given.do, given.k, given.v)
    dk, dv = (given.dk_by_head, given.dv_by_head) if plan.config.heads == "one" else (given.dk, given.dv)
    seqlens = seqlen_info(plan.spec, given)
    resident, _ = resident_and_streamed(plan, seqlens)
    # The scheduler takes the work tiles from `q`, and from `k` the heads that they share.
    sides = given._replace(q=dk) if plan.over_keys else given
    pair_among = ctas if plan.balanced and plan.persistent else None
    scheduler = make_scheduler_params(plan.spec, sides, resident, plan.resident_rows, pair_among)
    if plan.adds_to_dq:  # A head's accumulator takes as much of the L2 as its streamed tensors do.
        scheduler = scheduler._replace(heads_in_l2=(scheduler.heads_in_l2 + 1) // 2)
    return Params(
        **{
            region: _tma_tensor(plan, tile_layout, region, tensor)
            for region, tensor in zip(Stages._fields, tensors, strict=True)
        },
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
        scheduler=scheduler,
    )


def launch_pass(
    plan: Any, tile_layout: TileLayout, run_cta: Callable[[Any, Params], None], given: Any, stream: Any
) -> None:
    """Launches a kernel that calls `run_cta` with the plan and the parameters."""

    def attention_backward(params: Params) -> None:
        run_cta(plan, params)

    attention_backward.__name__ = "_".join(("backward", *plan.gradients))
    ctas = cutlass.max(given.sm_count, 1)
    params = _params(plan, tile_layout, given, ctas)
    cute.kernel(preprocess=False)(attention_backward)(params).launch(
        grid=(make_scheduler(plan, params).grid_clusters(ctas), 1, 1),
        block=(plan.threads, 1, 1),
        smem=plan.smem_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )
