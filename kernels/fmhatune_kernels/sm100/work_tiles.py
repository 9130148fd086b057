"""The loop over a CTA's work tiles, which every warp role runs for itself.

Under the schedule "dynamic" the launch has a cluster for each work tile. A running cluster cancels one that has not
started, by cluster launch control, and does its work. The answer reaches all warps through the pipeline "work".
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, const_expr, cute
from cutlass._mlir.dialects import llvm

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm100.cta import Cta
from fmhatune_kernels.sm100.pipeline import fence_smem_for_gemm
from fmhatune_kernels.sm100.plan import RESPONSE_BYTES

_TRY_CANCEL = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes{}.b128 [$0], [$1];"
_CANCELLED_CTA = """{
.reg .b64 low, high;
.reg .b128 response;
.reg .pred cancelled;
ld.shared.v2.b64 {low, high}, [$1];
mov.b128 response, {low, high};
mov.b32 $0, -1;
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 cancelled, response;
@cancelled clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 $0, response;
}"""


class WorkTile(NamedTuple):
    index: Int32  # among this CTA's work tiles
    at: Coord
    first_step: Int32  # among all of this CTA's steps
    steps: Int32


# Calls an action on each of the CTA's work tiles, as `for_each_work_tile` does.
Loop = Callable[[Callable[[WorkTile], None]], tuple[Int32, Int32]]


def _request(cta: Cta, index: Int32) -> None:
    """Asks for the work tile that follows number `index`. The leader's request is answered in both CTAs."""
    pipeline = cta.pipeline("work")
    response, barrier = cta.smem_address("responses", pipeline.stage(index)), pipeline.full_barrier(index)

    def cancel() -> None:
        pipeline.producer_acquire(index)
        with cute.arch.elect_one():
            multicast = ".multicast::cluster::all" if cta.plan.ctas > 1 else ""
            ptx(_TRY_CANCEL.format(multicast), [], Int32(response.toint()), Int32(barrier.toint()))

    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, RESPONSE_BYTES)
    when(cta.rank == 0, cancel)


def _receive(cta: Cta, index: Int32) -> Int32:
    """The cluster whose work tile follows number `index`. It is negative if none is left."""
    pipeline = cta.pipeline("work")
    pipeline.consumer_wait(index)
    address = Int32(cta.smem_address("responses", pipeline.stage(index)).toint()).ir_value()
    first_cta = llvm.inline_asm(Int32.mlir_type, [address], _CANCELLED_CTA, "=&r,r,~{memory}", has_side_effects=True)
    fence_smem_for_gemm(cta.plan.ctas)  # The next response is written through the async proxy too.
    pipeline.consumer_release(index)
    return cute.arch.make_warp_uniform(Int32(first_cta) >> (cta.plan.ctas - 1))


def _run(cta: Cta, action: cutlass.Constexpr, index: Int32, at: Coord, first_step: Int32) -> Int32:
    work = WorkTile(index, at, first_step, cta.mask(at).kv_tiles)
    action(work)
    return work.steps


@cute.jit
def for_each_work_tile(cta: Cta, action: cutlass.Constexpr, requests: cutlass.Constexpr = False) -> tuple[Int32, Int32]:
    """Calls `action` on each `WorkTile`, and returns the counts of work tiles and of steps.

    One warp of each CTA `requests` the dynamic work tiles. It asks once it has loaded the present one.
    """
    count, steps = Int32(0), Int32(0)
    if const_expr(cta.plan.dynamic):
        cluster = cute.arch.block_idx()[0] >> (cta.plan.ctas - 1)
        while cluster >= 0:
            steps += _run(cta, action, count, cta.work_tile_of_cluster(cluster), steps)
            if const_expr(requests):
                _request(cta, count)
            cluster = _receive(cta, count)
            count += 1
    elif const_expr(cta.plan.persistent and not cta.plan.spec.causal):
        # Counting these takes a division, whose result would hold the loop's counters in the threads' own registers.
        first, clusters = (extent[0] >> (cta.plan.ctas - 1) for extent in (cute.arch.block_idx(), cute.arch.grid_dim()))
        while first + count * clusters < cta.params.scheduler.tiles:
            steps += _run(cta, action, count, cta.scheduler.work_tile(count), steps)
            count += 1
    else:
        count = cta.scheduler.work_count()
        for index in cutlass.range(count, unroll=1):
            steps += _run(cta, action, index, cta.scheduler.work_tile(index), steps)
    return count, steps
