"""The work distribution: how much of a problem falls to each CTA, in the kernels' own tile order."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fmhatune_kernels.device.tile_order import IntegerOps, TileOrder, overhang, scheduler_params
from fmhatune_kernels.problem import Problem

# The last axis has four counts: steps (KV tiles); those of them that are masked or the first of a work tile; work
# tiles; and their rows that lie past the sequence's end.
Counts = NDArray[np.float64]

_NUMPY_OPS = IntegerOps(np.where, np.minimum, np.maximum, np.floor_divide, int)
_WARPGROUP_ROWS = 64
_IDLE_STEP = 0.4  # What a stream's step still costs if it sits out, since the others then wait with nothing to hide it.
_MOST_SAMPLED_TILES = 512  # They stand for all the work tiles of a head.
_MOST_TILES_PER_CLUSTER = 128  # With more, the clusters' work is as good as equal.


def _own_steps(problem: Problem, ends: Counts, origins: Counts, tile_m: int, tile_n: int, rows: int) -> Counts:
    """For each work tile, the mean steps of its streams, which have so many `rows` and sit out what they do not see."""
    left, right = problem.reach
    starts = ends[:, None] - np.arange(rows, tile_m + 1, rows)
    exists = (starts < problem.seq_k) & (starts + rows > problem.seq_k - problem.seq)
    first = (np.maximum(starts - left, 0) - origins[:, None]) // tile_n
    end = np.ceil((np.minimum(starts + rows + right, problem.seq_k) - origins[:, None]) / tile_n)
    return np.asarray(np.maximum((end - first) * exists, 1).mean(axis=1))


def _tile_costs(problem: Problem, tile_m: int, tile_n: int, tiles_per_head: int, sitting_out_rows: int) -> Counts:
    """The four counts of each work tile of one head, or of a sample of them, from the last tile to the first."""
    left, right = problem.reach
    sampled = min(tiles_per_head, _MOST_SAMPLED_TILES)
    rows_past_end = -problem.seq % tile_m - overhang(problem.seq, problem.seq_k, tile_m, _WARPGROUP_ROWS, tile_n)
    # A tile's end is one past the key that its last row faces, and its origin is the first key that any row sees.
    ends = problem.seq_k + rows_past_end - np.arange(sampled) * tiles_per_head // sampled * tile_m
    origins = np.maximum(ends - tile_m - left, 0)
    steps = np.maximum(np.ceil((np.minimum(ends + right, problem.seq_k) - origins) / tile_n), 1)
    before_diagonal = (np.minimum(ends - tile_m + right, problem.seq_k) - origins) // tile_n
    at_left_edge = (origins > 0) * math.ceil(tile_m / tile_n)
    masked = np.clip(steps - (before_diagonal - at_left_edge), 1, steps)
    if sitting_out_rows:
        own = _own_steps(problem, ends, origins, tile_m, tile_n, sitting_out_rows)
        steps = own + _IDLE_STEP * (steps - own)
    packing = problem.flops / replace(problem, varlen=False).flops if problem.varlen else 1
    return np.array([packing * steps, masked, np.ones(sampled), np.maximum(ends - problem.seq_k, 0)]).T


def _causal_work(problem: Problem, costs: Counts, tiles_per_head: int, clusters: int, least_steps: int) -> Counts:
    """Each persistent cluster's counts, from the kernels' tile order evaluated for all clusters at once."""
    params = scheduler_params(
        batch=problem.batch,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        tiles_per_head=tiles_per_head,
        seq_k=problem.seq_k,
        hd=problem.hd,
        hd_v=problem.spec.head_size_v,
        pair_among=clusters,
    )
    position = np.arange(clusters)[:, None], clusters
    order = TileOrder(params, balanced=True, persistent=True, cluster_position=lambda: position, ops=_NUMPY_OPS)
    work_count = order.work_count()
    work_index = np.arange(work_count.max())
    _, tile = order.head_and_tile(work_index)
    taken = work_index < work_count
    from_end = (tiles_per_head - 1 - tile) * taken
    work: Counts = costs[from_end * len(costs) // tiles_per_head] * taken[..., None]
    work[..., 0] = np.maximum(work[..., 0], least_steps * (work_index < work_count - 1))
    return np.asarray(work.sum(axis=1))


@lru_cache(maxsize=1024)
def work_distribution(
    problem: Problem,
    tile_m: int,
    tile_n: int,
    sms: int,
    per_sm: int,
    balanced: bool,
    least: int = 0,
    sitting_out_rows: int = 0,
) -> Counts:
    """The counts of every CTA, in an array of shape (`per_sm`, `sms`, 4). A pair of CTAs and its SMs count as one.

    A causal work tile that another follows lasts at least `least` steps. With one work tile for each CTA the hardware
    hands them out, and if the longest go first the result is much like that of persistent CTAs.
    """
    tiles_per_head = math.ceil(problem.seq / tile_m)
    tiles = problem.batch * problem.heads * tiles_per_head
    clusters = min(sms * per_sm, tiles)
    costs = _tile_costs(problem, tile_m, tile_n, tiles_per_head, sitting_out_rows)
    work = np.zeros((per_sm * sms, 4))
    if balanced and problem.causal and tiles < _MOST_TILES_PER_CLUSTER * clusters:
        work[:clusters] = _causal_work(problem, costs, tiles_per_head, clusters, least)
    else:
        longest = costs[costs[:, 0].argmax()]
        further_tiles = (tiles - 1 - np.arange(clusters)) // clusters
        work[:clusters] = longest + np.outer(further_tiles, costs.mean(axis=0))
    return work.reshape(per_sm, sms, 4)
