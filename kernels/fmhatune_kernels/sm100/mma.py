"""The two warps that issue products: S = Q K' and O += P V.

With a warp for each, S runs as far ahead as its buffers allow and neither product queues behind the other's waits.
Nothing relies on the order of products with different accumulators, which the PTX manual does not promise.
"""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from fmhatune_kernels.sm100.storage import Block, output_product, score_product


@cute.jit
def _multiply_scores(block: Block, tile: cutlass.Constexpr, turn: Int32, step: Int32, done: Int32, last: Int32) -> None:
    product = score_product(block.plan)
    queries, scores = block.channel("Q", tile), block.channel("S", tile)
    if done == 0:
        queries.wait(turn)
    scores.acquire(step)
    q = block.shared("Q", tile, product.a_layout())
    k = block.shared("K", block.channel("K").slot(step), product.b_layout())
    product.issue(block.s(tile, step), q, k, False)
    scores.publish_when_done(step)
    if done == last:
        queries.release_when_done(turn)


@cute.jit
def issue_scores(block: Block) -> None:
    step = Int32(0)
    for turn in cutlass.range(block.scheduler.count(), unroll=1):
        blocks = block.mask(block.scheduler.tile(turn)).blocks
        for done in cutlass.range(blocks, unroll=1):
            block.channel("K").wait(step)
            for tile in cutlass.range_constexpr(block.plan.tiles):
                _multiply_scores(block, tile, turn, step, done, blocks - 1)
            block.channel("K").release_when_done(step)
            step += 1
    if const_expr(block.plan.p_in_s):
        for tile in cutlass.range_constexpr(block.plan.tiles):
            block.channel("S", tile).drain(step)


def _multiply_output(block: Block, tile: int, step: Int32, accumulate: Boolean) -> None:
    product = output_product(block.plan)
    weights, output = block.channel("P", tile), block.channel("O", tile)
    output.acquire(step, fence=False)  # The next wait's serves both.
    weights.wait(step)
    v = block.shared("V", block.channel("V").slot(step), product.b_layout())
    product.issue(block.o(tile), block.p(tile, step), v, accumulate)
    if block.plan.p_in_s:
        block.channel("S", tile).release_when_done(step, to_both=False)
    else:
        weights.release_when_done(step)
    output.publish_when_done(step)


@cute.jit
def issue_output(block: Block) -> None:
    step = Int32(0)
    for turn in cutlass.range(block.scheduler.count(), unroll=1):
        blocks = block.mask(block.scheduler.tile(turn)).blocks
        for done in cutlass.range(blocks, unroll=1):
            block.channel("V").wait(step)
            for tile in cutlass.range_constexpr(block.plan.tiles):
                _multiply_output(block, tile, step, done > 0)
            block.channel("V").release_when_done(step)
            step += 1
