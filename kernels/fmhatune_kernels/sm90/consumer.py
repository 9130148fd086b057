"""A consumer warpgroup: S = Q K, softmax, O += P V, for its share of a tile's rows.

The loop is skewed by one block: a step multiplies the new block's keys and the last block's values. The skew carries
over from one tile to the next, so the tensor cores have work while a tile's output is stored.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.device.softmax import Softmax, overflowed, scale_rows
from fmhatune_kernels.sm90 import epilogue, fragments
from fmhatune_kernels.sm90.fragments import LANES_PER_ROW, by_rows
from fmhatune_kernels.sm90.ordering import compute_now
from fmhatune_kernels.sm90.plan import WARPGROUP
from fmhatune_kernels.sm90.storage import Block


@cute.jit
def when(condition: Boolean, action: cutlass.Constexpr) -> None:
    if condition:
        action()


@cute.jit
def either(condition: Boolean, action: cutlass.Constexpr, otherwise: cutlass.Constexpr) -> None:
    if condition:
        action()
    else:
        otherwise()


class Consumer:
    """A warpgroup's registers, and the moves that a step is made of. `step` counts key blocks, and `turn` tiles."""

    def __init__(self, block: Block, warpgroup: Int32) -> None:
        plan, config = block.plan, block.plan.config
        element, hd = element_type(plan.spec), plan.width
        self.block, self.plan, self.config, self.warpgroup = block, plan, config, warpgroup
        self.q_channel, self.k_channel, self.v_channel = (
            block.q_channel(warpgroup),
            block.k_channel(),
            block.v_channel(),
        )
        self.qk = fragments.make_mma(element, config.tile_n, config.q_path, OperandMajorMode.K)
        self.pv = fragments.make_mma(element, hd, config.p_path, OperandMajorMode.MN)
        self.s = fragments.accumulator(self.qk, plan.rows, config.tile_n)
        self.o = fragments.accumulator(self.pv, plan.rows, hd)
        self.k = fragments.describe_b(self.qk, block.k_tiles())
        v = block.v_tiles()
        self.v = fragments.describe_b(self.pv, cute.make_tensor(v.iterator, cute.select(v.layout, mode=[1, 0, 2])))
        if config.q_path == "rmem":
            self.q = cute.make_rmem_tensor(self.qk.partition_shape_A((plan.rows, hd)), element)
        else:
            self.q = fragments.describe_a(self.qk, block.q_tiles(warpgroup))
        self.p = cute.make_rmem_tensor_like(self.s, element)
        if config.p_path == "rmem":
            self.p_operand = fragments.as_operand(self.p)
        else:
            self.p_operand = fragments.describe_a(self.pv, block.p_tile(warpgroup))
        rows = cute.size(by_rows(self.s), mode=[0])
        self.softmax = Softmax.create(block.arguments.scaling.to_log2, rows, LANES_PER_ROW, config.rescale == "lazy")

    def view(self, tile: Tile) -> tuple[Mask, Int32]:
        """A tile's mask, and this warpgroup's first row."""
        return self.block.mask(tile), self.block.share(self.warpgroup, tile).row

    def destination(self, tile: Tile) -> tuple[Tile, Int32]:
        return self.block.arguments.lengths.queries.in_tensor(self.block.share(self.warpgroup, tile))

    def take_turn(self) -> None:
        if self.plan.pingpong:
            cute.arch.barrier(barrier_id=self.plan.turn_barrier(self.warpgroup), number_of_threads=2 * WARPGROUP)

    def pass_turn(self) -> None:
        if self.plan.pingpong:
            following = Int32(cutlass.select_(self.warpgroup == self.plan.warpgroups - 1, 0, self.warpgroup + 1))
            cute.arch.barrier_arrive(barrier_id=self.plan.turn_barrier(following), number_of_threads=2 * WARPGROUP)

    def receive_queries(self, turn: Int32) -> None:
        self.q_channel.wait(turn)
        if self.config.q_path == "rmem":
            tile = self.block.q_tiles(self.warpgroup)[None, None, self.q_channel.slot(turn)]
            fragments.read_operand(self.qk, tile, self.q)

    def start_scores(self, turn: Int32, step: Int32) -> None:
        q = self.q if self.config.q_path == "rmem" else self.q[None, None, None, self.q_channel.slot(turn)]
        k = self.k[None, None, None, self.k_channel.slot(step)]
        fragments.start_product(self.qk, self.s, q, k, accumulate=Boolean(False))

    def release_keys(self, turn: Int32, step: Int32, key_block: Int32, first: bool) -> None:
        """After the first product. Q's slot goes back too, as soon as neither Q nor O needs it."""
        self.k_channel.release(step)
        if self.config.o_path == "rmem" and self.config.q_path == "smem":
            when(key_block == 0, lambda: self.q_channel.release(turn))
        elif self.config.o_path == "rmem" and first:
            cute.arch.sync_warp()
            self.q_channel.release(turn)

    def start_output(self, step: Int32, accumulate: Boolean) -> None:
        v = self.v[None, None, None, self.v_channel.slot(step)]
        fragments.start_product(self.pv, self.o, self.p_operand, v, accumulate)

    def await_output(self, step: Int32) -> None:
        wait_group(0)
        self.v_channel.release(step)

    def mask_scores(self, mask: Mask, first_row: Int32, key_block: Int32) -> None:
        scores = by_rows(self.s)
        first_column = key_block * self.config.tile_n + 2 * fragments.lane_in_row()
        for row in range(self.softmax.rows):
            limit = mask.visible(first_row + fragments.row_of(row)) - first_column
            passed = mask.passed(first_row + fragments.row_of(row)) - first_column if self.plan.spec.window else None
            for column in range(cute.size(scores, mode=[1])):
                seen = limit > fragments.column_of(column)
                if passed is not None:
                    seen &= passed <= fragments.column_of(column)
                scores[row, column] = Float32(cutlass.select_(seen, scores[row, column], -Float32.inf))

    def rescale_output(self) -> None:
        def rescale() -> None:
            scale_rows(by_rows(self.o), self.softmax.factor)

        if self.softmax.lazy:
            when(self.softmax.moved(), rescale)
        else:
            rescale()

    def stage_weights(self) -> None:
        """Hands P to the second product, whose last run must be over."""
        fragments.narrow(self.s, self.p)
        self.publish_weights()

    def publish_weights(self) -> None:
        if self.config.p_path == "smem":
            fragments.write_tile(self.qk, self.p, self.block.p_tile(self.warpgroup))
            cute.arch.barrier(barrier_id=self.plan.p_barrier(self.warpgroup), number_of_threads=WARPGROUP)

    def close_rows(self, turn: Int32, tile: Tile) -> list[Float32]:
        """Stores the tile's LSE, and returns what its rows of O must be multiplied by."""
        arguments = self.block.arguments
        normalisers, lse = self.softmax.finish()

        def store() -> None:
            # The LSE is seldom wanted, so the tile is not kept for its sake alone.
            kept = self.plan.spec.causal or self.config.o_path == "rmem"
            epilogue.store_lse(arguments.lse, *self.destination(tile if kept else self.block.tile(turn)), lse)

        when(arguments.store_lse != 0, store)
        return normalisers

    def store_output(self, turn: Int32, tile: Tile, normalisers: list[Float32]) -> None:
        scale_rows(by_rows(self.o), normalisers)
        if self.config.o_path == "rmem":
            epilogue.store_output(self.block.arguments.output, *self.destination(tile), self.o)
            return
        slot = self.block.q_tiles(self.warpgroup)[None, None, self.q_channel.slot(turn)]
        fragments.write_tile(self.pv, fragments.rounded(self.o, slot.element_type), slot)
        cute.arch.sync_warp()
        self.q_channel.release(turn)


def _multiply(c: Consumer, turn: Int32, step: Int32, accumulate: Boolean) -> None:
    """Returns with this step's S ready. With overlap, the last step's P V is still running."""
    c.k_channel.wait(step)
    if c.config.overlap:
        c.take_turn()
        c.start_scores(turn, step)
        c.v_channel.wait(step - 1)
        c.start_output(step - 1, accumulate)
    else:
        c.v_channel.wait(step - 1)
        c.take_turn()
        c.start_output(step - 1, accumulate)
        c.await_output(step - 1)
        c.start_scores(turn, step)
    c.pass_turn()
    wait_group(1 if c.config.overlap else 0)


def _make_room(c: Consumer, step: Int32) -> None:
    """Returns once P may be overwritten. ptxas moves this wait among the softmax's instructions as it sees fit."""
    if c.config.overlap:
        c.await_output(step - 1)


def _weigh(c: Consumer, step: Int32, scores: cute.Tensor, weights: cute.Tensor) -> list[Float32]:
    """Returns each row's sum, once P may be overwritten."""
    if not c.plan.weighs_early:
        _make_room(c, step)
        return c.softmax.weigh(scores, weights)
    half = (c.softmax.rows, cute.size(scores, mode=[1]) // 2)
    early = c.softmax.weigh(*(cute.local_tile(each, half, (0, 0)) for each in (scores, weights)))
    compute_now(sum(early[1:], early[0]))
    _make_room(c, step)
    late = c.softmax.weigh(*(cute.local_tile(each, half, (0, 1)) for each in (scores, weights)))
    return [one + other for one, other in zip(early, late, strict=True)]


def _speculate(c: Consumer, step: Int32) -> None:
    """A softmax with no maximum, which is a quarter of its instructions.

    Any reference serves that keeps the weights in range, and the one in hand is a score that the row has seen, so
    they cannot all underflow. S is kept, and a warp whose weights come out too large takes the step again.
    """
    scores, weights = by_rows(c.s), cute.make_rmem_tensor_like(c.s)
    sums = _weigh(c, step, scores, by_rows(weights))
    fragments.narrow(weights, c.p)

    def take_again() -> None:
        c.softmax.absorb(scores, first=False)
        fragments.narrow(c.s, c.p)
        c.rescale_output()

    either(overflowed(sums, c.plan.spec.dtype), take_again, lambda: c.softmax.add(sums))
    c.publish_weights()


def _first_softmax(c: Consumer, turn: Int32, tile: Tile, step: Int32) -> None:
    mask, first_row = c.view(tile)
    key_block = mask.blocks - 1
    c.release_keys(turn, step, key_block, first=True)
    c.block.arguments.scaling.cap(c.s)
    masked = c.plan.spec.window or key_block >= mask.clear_blocks(first_row)
    when(masked, lambda: c.mask_scores(mask, first_row, key_block))
    c.softmax.absorb(by_rows(c.s), first=True)


def _begin(c: Consumer, tile: Tile) -> None:
    """The first block of the first tile, which has no product to share its step with."""
    turn = step = Int32(0)
    when(c.warpgroup == c.plan.warpgroups - 1, c.pass_turn)
    c.receive_queries(turn)
    c.k_channel.wait(step)
    c.take_turn()
    c.start_scores(turn, step)
    c.pass_turn()
    wait_group(0)
    _first_softmax(c, turn, tile, step)
    c.stage_weights()


def _advance(
    c: Consumer, turn: Int32, tile: Tile, step: Int32, key_block: Int32, accumulate: Boolean, masked: bool
) -> None:
    _multiply(c, turn, step, accumulate)
    c.release_keys(turn, step, key_block, first=False)
    c.block.arguments.scaling.cap(c.s)
    if masked:
        c.mask_scores(*c.view(tile), key_block)
    if c.plan.speculative and not masked:
        _speculate(c, step)
        return
    c.softmax.absorb(by_rows(c.s), first=False)
    _make_room(c, step)
    c.stage_weights()
    c.rescale_output()


def _change_tile(c: Consumer, turn: Int32, before: Tile, step: Int32, accumulate: Boolean) -> Tile:
    """The last product of the tile `before`, and the first of tile `turn`, which it returns."""
    c.receive_queries(turn)
    normalisers = c.close_rows(turn - 1, before)
    _multiply(c, turn, step, accumulate)
    tile = c.block.tile(turn)
    _first_softmax(c, turn, tile, step)
    _make_room(c, step)
    c.stage_weights()
    c.store_output(turn - 1, before, normalisers)
    return tile


def _end(c: Consumer, turn: Int32, tile: Tile, step: Int32, accumulate: Boolean) -> None:
    # The last warpgroup has passed one more turn, which nobody may be left holding.
    when(c.warpgroup == 0, c.take_turn)
    c.v_channel.wait(step - 1)
    c.start_output(step - 1, accumulate)
    normalisers = c.close_rows(turn, tile)
    c.await_output(step - 1)
    c.store_output(turn, tile, normalisers)


def _span(c: Consumer, tile: Tile) -> tuple[Int32, Int32, Int32 | int]:
    """A tile's key blocks after the one that it starts with. Those from `edge` to just before `clear` need no mask."""
    mask, first_row = c.view(tile)
    left = mask.blocks - 1
    clear = cutlass.min(mask.clear_blocks(first_row), left)
    edge = cutlass.min(mask.edge_blocks(first_row + c.plan.rows - 1), clear) if c.plan.spec.window else 0
    return left, clear, edge


@cute.jit
def consume(block: Block, warpgroup: Int32) -> None:
    """Key blocks come last to first, so those on the diagonal lead. A tile's first P V overwrites O.

    The tile is kept from step to step, since working it out again would hold up the products.
    """
    c = Consumer(block, warpgroup)
    count, tile = block.scheduler.count(), block.tile(Int32(0))
    _begin(c, tile)
    step = tile_start = Int32(1)
    for turn in cutlass.range(count, unroll=1):
        left, clear, edge = _span(c, tile)
        if const_expr(block.plan.spec.causal or block.plan.spec.window):
            for done in cutlass.range(left - clear, unroll=1):
                _advance(c, turn, tile, step, left - 1 - done, step != tile_start, masked=True)
                step += 1
        for done in cutlass.range(clear - edge, unroll=1):
            _advance(c, turn, tile, step, clear - 1 - done, step != tile_start, masked=False)
            step += 1
        if const_expr(block.plan.spec.window):
            for done in cutlass.range(edge, unroll=1):
                _advance(c, turn, tile, step, edge - 1 - done, step != tile_start, masked=True)
                step += 1
        if const_expr(block.plan.persistent):  # noqa: SIM102
            if turn + 1 < count:
                tile = _change_tile(c, turn + 1, tile, step, step != tile_start)
                step += 1
                tile_start = step
    _end(c, count - 1, tile, step, step != tile_start)
