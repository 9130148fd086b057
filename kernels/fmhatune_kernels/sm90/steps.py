"""The kinds of step that a consumer warpgroup takes. `mainloop.py` says which comes when.

Steps are software-pipelined by one KV tile: a step issues the QK GEMM of its own KV tile and the PV GEMM of the
previous one. That carries over from one work tile to the next, so the tensor cores have work while O is stored.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.device.branches import either, when
from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.sm90 import fragments
from fmhatune_kernels.sm90.consumer import Consumer
from fmhatune_kernels.sm90.fragments import by_rows
from fmhatune_kernels.sm90.instruction_order import compute_now


class Ranges(NamedTuple):
    """How many KV tiles a work tile has left after its first step, and the end and the start of the unmasked ones."""

    remaining: Int32
    unmasked_end: Int32
    unmasked_begin: Int32


def _ranges(consumer: Consumer, mask: Mask, first_row: Int32) -> Ranges:
    """They bound loops, whose counters ptxas keeps in the warp's shared registers only if it knows them uniform."""
    spec, uniform = consumer.plan.spec, cute.arch.make_warp_uniform
    remaining = unmasked_end = uniform(mask.kv_tiles - 1)
    if spec.causal or spec.window:
        unmasked_end = cutlass.min(uniform(mask.unmasked_end(first_row)), remaining)
    if not spec.window:
        return Ranges(remaining, unmasked_end, Int32(0))
    last_row = first_row + consumer.plan.warpgroup_rows - 1
    return Ranges(remaining, unmasked_end, cutlass.min(uniform(mask.unmasked_begin(last_row)), unmasked_end))


def _issue_gemms(consumer: Consumer, work_index: Int32, step: Int32, accumulate: Boolean) -> None:
    """Issues a step's QK GEMM, and the previous step's PV GEMM."""
    consumer.k_pipeline.consumer_wait(step)
    if consumer.config.overlap:
        consumer.pingpong_wait()
        consumer.issue_qk(work_index, step)
        if not consumer.plan.joint_stages:
            consumer.v_pipeline.consumer_wait(step - 1)
        consumer.issue_pv(step - 1, accumulate)
    else:
        consumer.v_pipeline.consumer_wait(step - 1)
        consumer.pingpong_wait()
        consumer.issue_pv(step - 1, accumulate)
        consumer.wait_for_pv(step - 1)
        consumer.issue_qk(work_index, step)
    consumer.pingpong_arrive()


def _wait_for_s(consumer: Consumer) -> None:
    """With `overlap`, the previous step's PV GEMM is still running afterwards."""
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


def _full_softmax(consumer: Consumer, step: Int32, first: bool) -> None:
    """A step's softmax with the search for a maximum, up to the writing of P."""
    consumer.softmax.update(by_rows(consumer.s), first)
    _wait_until_p_is_free(consumer, step)
    consumer.write_p()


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

    either(consumer.softmax.speculation_failed(tile_sums), redo, accept)
    consumer.publish_p()


def _first_scores(consumer: Consumer, work_index: Int32, step: Int32, wait_for_s: Callable[[], None]) -> Ranges:
    """Waits for S in a work tile's first step, and caps and masks it. The mask is read while S is computed."""
    mask, first_row = consumer.mask_and_first_row(work_index)
    ranges = _ranges(consumer, mask, first_row)
    kv_tile = ranges.remaining
    masked = consumer.plan.spec.window or cute.arch.vote_any_sync(kv_tile >= mask.unmasked_end(first_row))
    wait_for_s()
    consumer.release_qk_operands(work_index, step, kv_tile, first=True)
    consumer.cta.params.scaling.apply_softcap(consumer.s)
    when(masked, lambda: consumer.apply_mask(mask, first_row, kv_tile))
    return ranges


def prologue(consumer: Consumer, work_index: Int32, step: Int32) -> Ranges:
    """A first step that follows no other, and so has a QK GEMM and no PV GEMM."""
    consumer.wait_for_q(work_index)
    consumer.k_pipeline.consumer_wait(step)
    consumer.pingpong_wait()
    consumer.issue_qk(work_index, step)
    consumer.pingpong_arrive()
    ranges = _first_scores(consumer, work_index, step, lambda: wait_group(0))
    if consumer.plan.joint_stages:
        consumer.k_pipeline.consumer_release(step)
    consumer.softmax.update(by_rows(consumer.s), first=True)
    consumer.write_p()
    return ranges


def later_step(
    consumer: Consumer, work_index: Int32, step: Int32, kv_tile: Int32, accumulate: Boolean, masked: bool
) -> None:
    """Any step of a work tile but its first."""
    _issue_gemms(consumer, work_index, step, accumulate)
    mask = consumer.mask_and_first_row(work_index) if masked else None
    _wait_for_s(consumer)
    consumer.release_qk_operands(work_index, step, kv_tile, first=False)
    consumer.cta.params.scaling.apply_softcap(consumer.s)
    if mask:
        consumer.apply_mask(*mask, kv_tile)
    if consumer.plan.speculative and not masked:
        _speculative_softmax(consumer, step)
        return
    _full_softmax(consumer, step, first=False)
    consumer.rescale_o()


def next_work_tile(consumer: Consumer, work_index: Int32, step: Int32, accumulate: Boolean) -> Ranges:
    """The step that finishes the previous work tile and starts number `work_index`."""
    consumer.wait_for_q(work_index)
    o_scales = consumer.finalize_softmax(work_index - 1)
    _issue_gemms(consumer, work_index, step, accumulate)
    ranges = _first_scores(consumer, work_index, step, lambda: _wait_for_s(consumer))
    _full_softmax(consumer, step, first=True)
    consumer.store_o(work_index - 1, o_scales)
    return ranges


def finish(consumer: Consumer, work_index: Int32, step: Int32, accumulate: Boolean, idle: Boolean | bool) -> None:
    """The last PV GEMM and the results of a work tile that no other follows at once.

    If the warpgroup is then `idle` for this step, it passes on its ping-pong slot before it takes time to store O.
    """
    consumer.v_pipeline.consumer_wait(step - 1)
    consumer.issue_pv(step - 1, accumulate)
    when(idle, consumer.pass_pingpong_slot)
    o_scales = consumer.finalize_softmax(work_index)
    if consumer.plan.joint_stages:  # The stage is released when this step is sat out.
        wait_group(0)
    else:
        consumer.wait_for_pv(step - 1)
    consumer.store_o(work_index, o_scales)
