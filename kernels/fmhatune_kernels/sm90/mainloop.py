"""The main loop of a consumer warpgroup.

The loop is software-pipelined by one KV tile: a step issues the QK GEMM of its own KV tile and the PV GEMM of the
previous one. That carries over from one work tile to the next, so the tensor cores have work while O is stored.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.device.branches import either, when
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm90 import fragments
from fmhatune_kernels.sm90.consumer import Consumer
from fmhatune_kernels.sm90.cta import Cta
from fmhatune_kernels.sm90.fragments import by_rows
from fmhatune_kernels.sm90.instruction_order import compute_now


def _issue_gemms(consumer: Consumer, work_index: Int32, step: Int32, accumulate: Boolean) -> None:
    """Issues a step's two GEMMs and waits for S. With `overlap`, the previous step's PV GEMM is still running."""
    consumer.k_pipeline.consumer_wait(step)
    if consumer.config.overlap:
        consumer.pingpong_wait()
        consumer.issue_qk(work_index, step)
        consumer.v_pipeline.consumer_wait(step - 1)
        consumer.issue_pv(step - 1, accumulate)
    else:
        consumer.v_pipeline.consumer_wait(step - 1)
        consumer.pingpong_wait()
        consumer.issue_pv(step - 1, accumulate)
        consumer.wait_for_pv(step - 1)
        consumer.issue_qk(work_index, step)
    consumer.pingpong_arrive()
    wait_group(1 if consumer.config.overlap else 0)


def _wait_until_p_is_free(consumer: Consumer, step: Int32) -> None:
    """Waits for the PV GEMM that reads the previous P. ptxas moves this wait within the softmax as it sees fit."""
    if consumer.config.overlap:
        consumer.wait_for_pv(step - 1)


def _exponentiate(consumer: Consumer, step: Int32, scores: cute.Tensor, p: cute.Tensor) -> list[Float32]:
    """Fills `p` from the scores and returns each row's sum. By then the previous P may be overwritten."""
    softmax = consumer.softmax
    if not consumer.plan.exponentiates_early:
        _wait_until_p_is_free(consumer, step)
        return softmax.exponentiate(scores, p)
    half = (softmax.rows, cute.size(scores, mode=[1]) // 2)
    early_sums = softmax.exponentiate(cute.local_tile(scores, half, (0, 0)), cute.local_tile(p, half, (0, 0)))
    compute_now(sum(early_sums[1:], early_sums[0]))
    _wait_until_p_is_free(consumer, step)
    late_sums = softmax.exponentiate(cute.local_tile(scores, half, (0, 1)), cute.local_tile(p, half, (0, 1)))
    return [early + late for early, late in zip(early_sums, late_sums, strict=True)]


def _speculative_softmax(consumer: Consumer, step: Int32) -> None:
    """A step's softmax without the search for a maximum, which is a quarter of its instructions.

    Any `row_max` serves that keeps P in range. The one in hand is a score that the row has seen, so the row's sum
    cannot underflow. S is kept, and a warp whose P comes out too large takes the step again with the full softmax.
    """
    scores = by_rows(consumer.s)
    p_float32 = cute.make_rmem_tensor_like(consumer.s)
    tile_sums = _exponentiate(consumer, step, scores, by_rows(p_float32))
    fragments.convert(p_float32, consumer.p)

    def redo() -> None:
        consumer.softmax.update(scores, first=False)
        fragments.convert(consumer.s, consumer.p)
        consumer.rescale_o()

    def accept() -> None:
        consumer.softmax.add_to_row_sum(tile_sums)

    either(consumer.softmax.speculation_failed(tile_sums, consumer.plan.spec.dtype), redo, accept)
    consumer.publish_p()


def _first_softmax(consumer: Consumer, work_index: Int32, work: Coord, step: Int32) -> None:
    """The softmax of a work tile's first step, which starts the rows' state."""
    mask, first_row = consumer.mask_and_first_row(work)
    kv_tile = mask.kv_tiles - 1
    consumer.release_qk_operands(work_index, step, kv_tile, first=True)
    consumer.cta.params.scaling.apply_softcap(consumer.s)
    masked = consumer.plan.spec.window or kv_tile >= mask.unmasked_end(first_row)
    when(masked, lambda: consumer.apply_mask(mask, first_row, kv_tile))
    consumer.softmax.update(by_rows(consumer.s), first=True)


def start_pingpong(consumer: Consumer) -> None:
    when(consumer.warpgroup == consumer.plan.warpgroups - 1, consumer.pingpong_arrive)


def end_pingpong(consumer: Consumer) -> None:
    """The last warpgroup has handed on one more ping-pong slot, and no named barrier may be left half full at exit."""
    when(consumer.warpgroup == 0, consumer.pingpong_wait)


def prologue(consumer: Consumer, work_index: Int32, work: Coord, step: Int32) -> None:
    """A first step that follows no other, and so has a QK GEMM and no PV GEMM."""
    consumer.wait_for_q(work_index)
    consumer.k_pipeline.consumer_wait(step)
    consumer.pingpong_wait()
    consumer.issue_qk(work_index, step)
    consumer.pingpong_arrive()
    wait_group(0)
    _first_softmax(consumer, work_index, work, step)
    consumer.write_p()


def _step(
    consumer: Consumer, work_index: Int32, work: Coord, step: Int32, kv_tile: Int32, accumulate: Boolean, masked: bool
) -> None:
    """Any step of a work tile but its first."""
    _issue_gemms(consumer, work_index, step, accumulate)
    consumer.release_qk_operands(work_index, step, kv_tile, first=False)
    consumer.cta.params.scaling.apply_softcap(consumer.s)
    if masked:
        consumer.apply_mask(*consumer.mask_and_first_row(work), kv_tile)
    if consumer.plan.speculative and not masked:
        _speculative_softmax(consumer, step)
        return
    consumer.softmax.update(by_rows(consumer.s), first=False)
    _wait_until_p_is_free(consumer, step)
    consumer.write_p()
    consumer.rescale_o()


def next_work_tile(consumer: Consumer, work_index: Int32, previous: Coord, step: Int32, accumulate: Boolean) -> Coord:
    """The step that finishes the `previous` work tile and starts number `work_index`, which it returns."""
    consumer.wait_for_q(work_index)
    o_scales = consumer.finalize_softmax(work_index - 1, previous)
    _issue_gemms(consumer, work_index, step, accumulate)
    work = consumer.cta.work_tile(work_index)
    _first_softmax(consumer, work_index, work, step)
    _wait_until_p_is_free(consumer, step)
    consumer.write_p()
    consumer.store_o(work_index - 1, previous, o_scales)
    return work


def finish(consumer: Consumer, work_index: Int32, work: Coord, step: Int32, accumulate: Boolean) -> None:
    """The last PV GEMM and the results of a work tile that no other follows."""
    consumer.v_pipeline.consumer_wait(step - 1)
    consumer.issue_pv(step - 1, accumulate)
    o_scales = consumer.finalize_softmax(work_index, work)
    consumer.wait_for_pv(step - 1)
    consumer.store_o(work_index, work, o_scales)


def _kv_tile_ranges(consumer: Consumer, work: Coord) -> tuple[Int32, Int32, Int32 | int]:
    """How many KV tiles a work tile has left after its first step, and the end and the start of the unmasked ones."""
    mask, first_row = consumer.mask_and_first_row(work)
    remaining = mask.kv_tiles - 1
    unmasked_end = cutlass.min(mask.unmasked_end(first_row), remaining)
    if not consumer.plan.spec.window:
        return remaining, unmasked_end, 0
    last_row = first_row + consumer.plan.warpgroup_rows - 1
    return remaining, unmasked_end, cutlass.min(mask.unmasked_begin(last_row), unmasked_end)


@cute.jit
def later_steps(consumer: Consumer, work_index: Int32, work: Coord, step: Int32, first_pv_step: Int32) -> Int32:
    """Takes a work tile's steps after its first, from `step` on, and returns the number of the next.

    KV tiles come last to first: those on the diagonal, then the unmasked ones, then those at the window's left edge.
    The PV GEMM that `first_pv_step` issues overwrites O.
    """
    spec = consumer.plan.spec
    remaining, unmasked_end, unmasked_begin = _kv_tile_ranges(consumer, work)
    if const_expr(spec.causal or spec.window):
        for done in cutlass.range(remaining - unmasked_end, unroll=1):
            _step(consumer, work_index, work, step, remaining - 1 - done, step != first_pv_step, masked=True)
            step += 1
    for done in cutlass.range(unmasked_end - unmasked_begin, unroll=1):
        _step(consumer, work_index, work, step, unmasked_end - 1 - done, step != first_pv_step, masked=False)
        step += 1
    if const_expr(spec.window):
        for done in cutlass.range(unmasked_begin, unroll=1):
            _step(consumer, work_index, work, step, unmasked_begin - 1 - done, step != first_pv_step, masked=True)
            step += 1
    return step


@cute.jit
def run_consumer(cta: Cta, warpgroup: Int32) -> None:
    """Runs a consumer warpgroup over all of its CTA's work tiles.

    `work` stays in registers, since computing it would delay the GEMMs.
    """
    consumer = Consumer(cta, warpgroup)
    work_count = cta.scheduler.work_count()
    work = cta.work_tile(Int32(0))
    start_pingpong(consumer)
    prologue(consumer, Int32(0), work, Int32(0))
    step = first_pv_step = Int32(1)
    for work_index in cutlass.range(work_count, unroll=1):
        step = later_steps(consumer, work_index, work, step, first_pv_step)
        if const_expr(cta.plan.persistent):  # noqa: SIM102
            if work_index + 1 < work_count:
                work = next_work_tile(consumer, work_index + 1, work, step, step != first_pv_step)
                step += 1
                first_pv_step = step
    last_index, accumulate = work_count - 1, step != first_pv_step
    end_pingpong(consumer)
    finish(consumer, last_index, work, step, accumulate)
