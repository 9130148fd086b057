"""The order in which CTAs take work tiles.

This is plain integer arithmetic that needs no DSL. The kernels trace it (`scheduler.py`) and the estimate evaluates it
on arrays, so there is one order for both. A "head" here is one head of one sequence of the batch, and a "cluster" is
the one or two CTAs that take a work tile together.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

# The K and V of the heads that run together should stay in the L2, of which one SM reaches half directly.
L2_BUDGET_BYTES = 20 * 2**20
# Device memory keeps up without the L2's help while this many clusters read each head's K and V at the same time.
_ENOUGH_READERS = 4


class IntegerOps(NamedTuple):
    """The operations that Python's integers, NumPy's arrays and the DSL's values each spell in their own way."""

    select: Callable[[Any, Any, Any], Any]
    minimum: Callable[[Any, Any], Any]
    maximum: Callable[[Any, Any], Any]
    unsigned_divide: Callable[[Any, Any], Any]
    divisor: Callable[[Any], Any]  # prepares a number for `divmod`, since a GPU has no integer division


PYTHON_OPS = IntegerOps(lambda condition, yes, no: yes if condition else no, min, max, operator.floordiv, int)


def overhang(seq: Any, seq_k: Any, tile_m: int, warpgroup_rows: int, tile_n: int) -> Any:
    """The rows by which the causal work tiles of a ragged sequence start before row 0.

    The shift makes the partly empty work tile the first, which has the fewest keys, and not the last, which has the
    most. It is the least multiple of `warpgroup_rows` that saves as many KV tiles as the largest shift would. A larger
    one would only push the diagonal across one more KV tile, which must then be masked.
    """
    grain = math.gcd(tile_m, tile_n)
    spare_rows = tile_m - 1 - (seq + tile_m - 1) % tile_m
    largest = spare_rows // warpgroup_rows * warpgroup_rows
    slack = grain - 1 - (seq_k + spare_rows - largest + grain - 1) % grain
    least = largest - slack // warpgroup_rows * warpgroup_rows
    return least * (least > 0)


def kv_heads_in_l2(seq_k: Any, hd: int, hd_v: int, ops: IntegerOps = PYTHON_OPS) -> Any:
    """How many heads of K and V fit `L2_BUDGET_BYTES`, and at least 1. An element takes 2 bytes."""
    fitting = L2_BUDGET_BYTES // (2 * (hd + hd_v)) // seq_k
    return ops.select(fitting > 0, fitting, 1)


def paired_heads(
    heads: Any, tiles_per_head: Any, clusters: Any, group: Any, heads_in_l2: Any, ops: IntegerOps = PYTHON_OPS
) -> Any:
    """How many heads have their causal work tiles taken in pairs, a long one with a short one.

    They are enough to fill all but the last of the whole rounds of pairs. Their tiles are an even number, and at least
    one head is left. The tiles of the other heads go singly, which evens out the clusters' work but has more heads
    running at once. If that would overrun the L2 to save less than half a round, as many heads as possible are paired.
    """
    rounds = heads * tiles_per_head // (2 * clusters)
    leftover_tiles = heads * tiles_per_head % (2 * clusters)
    multiple = 1 + (tiles_per_head & 1)
    most = (heads - 1) // multiple * multiple
    wanted_tiles = 2 * clusters * ops.select(rounds > 0, rounds - 1, 0)
    enough = (wanted_tiles + multiple * tiles_per_head - 1) // (multiple * tiles_per_head) * multiple
    unpaired = heads - enough
    overruns_l2 = (unpaired > 2 * heads_in_l2) & (unpaired * _ENOUGH_READERS > clusters * group)
    return ops.select((enough > most) | (overruns_l2 & (rounds > 0) & (leftover_tiles > clusters)), most, enough)


class Rounds(NamedTuple):
    """A number of items divided among the clusters: `whole` for each, and one more for the first `remainder`."""

    whole: Any
    remainder: Any


class PairedOrder(NamedTuple):
    """The items of a persistent causal launch: `pairs` of the first heads' tiles, then the other heads' tiles."""

    pairs: Any
    paired_heads: Any
    by_unpaired_heads: Any
    pair_rounds: Rounds
    item_rounds: Rounds  # of pairs and single tiles together


def paired_order(
    heads: Any, tiles_per_head: Any, resident: Any, group: Any, heads_in_l2: Any, ops: IntegerOps
) -> PairedOrder:
    """Divides the causal work tiles among at most `resident` persistent clusters."""
    clusters = ops.maximum(ops.minimum(heads * tiles_per_head, resident), 1)
    paired = paired_heads(heads, tiles_per_head, clusters, group, heads_in_l2, ops)
    pairs = paired * tiles_per_head // 2
    items = heads * tiles_per_head - pairs
    return PairedOrder(
        pairs=pairs,
        paired_heads=paired,
        by_unpaired_heads=ops.divisor(heads - paired),
        pair_rounds=Rounds(pairs // clusters, pairs % clusters),
        item_rounds=Rounds(items // clusters, items % clusters),
    )


class SchedulerParams(NamedTuple):
    """The sizes of a launch, worked out once on the host. The fields named `by_` are divisors for `divmod`."""

    tiles: Any
    tiles_per_head: Any
    heads_in_l2: Any  # query heads whose K and V fit the L2 together
    all_heads: Any
    by_tiles_per_head: Any
    by_heads: Any
    by_group: Any
    paired: Any  # a PairedOrder if the launch is persistent and causal, or else None


def scheduler_params(
    *,
    batch: Any,
    heads: Any,
    kv_heads: Any,
    tiles_per_head: Any,
    seq_k: Any,
    hd: int,
    hd_v: int,
    pair_among: Any = None,
    ops: IntegerOps = PYTHON_OPS,
) -> SchedulerParams:
    """The parameters of a launch. `pair_among` is the number of resident clusters, if it is persistent and causal."""
    group = heads // kv_heads
    heads_in_l2 = ops.minimum(kv_heads_in_l2(seq_k, hd, hd_v, ops), kv_heads * batch) * group
    params = SchedulerParams(
        tiles=tiles_per_head * heads * batch,
        tiles_per_head=tiles_per_head,
        heads_in_l2=heads_in_l2,
        all_heads=heads * batch,
        by_tiles_per_head=ops.divisor(tiles_per_head),
        by_heads=ops.divisor(heads),
        by_group=ops.divisor(group),
        paired=None,
    )
    if pair_among is None:
        return params
    return params._replace(paired=paired_order(heads * batch, tiles_per_head, pair_among, group, heads_in_l2, ops))


def rotated_tile(params: SchedulerParams, tile: Any, work_index: Any, by_rounds_to_repeat: Any) -> Any:
    """The tile of the same head that a persistent cluster takes instead, where there is no causal mask.

    After so many rounds a new head starts with cluster 0, and each cluster would repeat its tiles. They then move on by
    one, so that a head's last tile, which may be quick, does not always fall to the same clusters.
    """
    return (tile + work_index // by_rounds_to_repeat) % params.by_tiles_per_head


@dataclass(frozen=True)
class TileOrder:
    """The work tiles of one cluster. Tiles are numbered head by head, so clusters that run together share K and V.

    Causal tiles differ in length, and are `balanced` in one of two ways. With one tile for each cluster, the hardware
    evens out the work if the longest start first. Persistent clusters instead take tiles in pairs, a long one with a
    short one, so that all pairs cost about the same. A last round of pairs could leave most clusters idle, so the
    last heads' tiles go singly, the longest first. The order of the clusters reverses at each round, like a snake.
    """

    params: SchedulerParams
    balanced: bool
    persistent: bool
    cluster_position: Callable[[], tuple[Any, Any]]  # gives this cluster's index, and the number of clusters
    ops: IntegerOps = PYTHON_OPS

    def work_count(self) -> Any:
        """How many work tiles this cluster has: at least one."""
        if not self.persistent:
            return 1
        if self.balanced:
            return self._own_items(self.params.paired.pair_rounds) + self._own_items(self.params.paired.item_rounds)
        cluster, clusters = self.cluster_position()
        return self.ops.unsigned_divide(self.params.tiles - cluster + clusters - 1, clusters)

    def head_and_tile(self, work_index: Any) -> tuple[Any, Any]:
        """The head of this cluster's work tile number `work_index`, and the tile's index within that head."""
        cluster, clusters = self.cluster_position()
        if self.balanced and self.persistent:
            return self._in_paired_order(work_index)
        if self.balanced:
            return self._longest_first(cluster)
        head, tile = divmod(cluster + work_index * clusters, self.params.by_tiles_per_head)
        return head, tile

    def _snake_position(self, round_index: Any) -> Any:
        cluster, clusters = self.cluster_position()
        return self.ops.select((round_index & 1) == 0, cluster, clusters - 1 - cluster)

    def _own_items(self, rounds: Rounds) -> Any:
        return rounds.whole + self.ops.select(self._snake_position(rounds.whole) < rounds.remainder, 1, 0)

    def _in_paired_order(self, work_index: Any) -> tuple[Any, Any]:
        order, select = self.params.paired, self.ops.select
        _, clusters = self.cluster_position()
        round_index = self.ops.maximum(work_index >> 1, work_index - self._own_items(order.pair_rounds))
        item = round_index * clusters + self._snake_position(round_index)
        # Both answers are worked out and one is selected, which is cheaper than a branch.
        from_end, unpaired_head = divmod(item - order.pairs, order.by_unpaired_heads)
        single_head = order.paired_heads + unpaired_head
        single_tile = self.params.tiles_per_head - 1 - from_end
        pair_head, pair_tile = self._long_then_short(2 * item + (work_index & 1))
        return select(item < order.pairs, pair_head, single_head), select(item < order.pairs, pair_tile, single_tile)

    def _long_then_short(self, number: Any) -> tuple[Any, Any]:
        """The paired heads' tile number `number`: a head's last tile, then its first, its last but one, and so on.

        With an odd number of tiles every other head runs backwards, so that two heads' middle tiles make a pair.
        """
        head, position = divmod(number, self.params.by_tiles_per_head)
        last = self.params.tiles_per_head - 1
        position = self.ops.select((head & self.params.tiles_per_head & 1) == 0, position, last - position)
        long_tile = last - (position >> 1)
        return head, self.ops.select((position & 1) == 0, long_tile, position >> 1)

    def _longest_first(self, number: Any) -> tuple[Any, Any]:
        """The launch's tile number `number`, longest first within each section of heads whose K and V fit the L2."""
        params = self.params
        first_head = number // params.by_tiles_per_head // params.heads_in_l2 * params.heads_in_l2
        heads = self.ops.minimum(params.heads_in_l2, params.all_heads - first_head)
        position = number - first_head * params.tiles_per_head
        from_end = self.ops.unsigned_divide(position, heads)
        return first_head + position - from_end * heads, params.tiles_per_head - 1 - from_end
