"""How much of a problem falls to each thread block, as the kernels' scheduler deals out its tiles."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fmhatune_kernels.device.overhang import overhang
from fmhatune_kernels.device.pairing import cached_kv_heads, paired_heads
from fmhatune_kernels.problem import Problem

# The last axis counts steps (blocks of keys), the steps among those that are masked or first in a tile, tiles, and
# their rows that lie past the sequence's end.
Loads = NDArray[np.float64]

_ROWS = 64  # of a warpgroup's product
_MOST_SAMPLED = 512  # tiles, which stand for all those of a head
_MOST_ROUNDS = 32  # With more, the blocks' loads are as good as equal.


def _tiles(problem: Problem, span: int, keys: int, count: int) -> Loads:
    """Those of one head, from its last to its first."""
    (left, right), sampled = problem.reach, min(count, _MOST_SAMPLED)
    past = -problem.seq % span - overhang(problem.seq, problem.seq_k, span, _ROWS, keys)
    ends = problem.seq_k + past - np.arange(sampled) * count // sampled * span
    origins = np.maximum(ends - span - left, 0)
    steps = np.maximum(np.ceil((np.minimum(ends + right, problem.seq_k) - origins) / keys), 1)
    clear = (np.minimum(ends - span + right, problem.seq_k) - origins) // keys - (origins > 0) * math.ceil(span / keys)
    packing = problem.flops / replace(problem, varlen=False).flops if problem.varlen else 1
    edges = np.clip(steps - clear, 1, steps)
    return np.array([packing * steps, edges, np.ones(sampled), np.maximum(ends - problem.seq_k, 0)]).T


@lru_cache(maxsize=1024)
def loads(problem: Problem, span: int, keys: int, sms: int, per_sm: int, by_length: bool) -> Loads:
    """By the block's place on its SM, and then by SM.

    With one tile a block the hardware deals, and if the longest go first it ends up much as persistent blocks do.
    """
    count, heads = math.ceil(problem.seq / span), problem.batch * problem.heads
    tiles, blocks = _tiles(problem, span, keys, count), min(sms * per_sm, heads * count)
    group = problem.heads // problem.kv_heads
    cached_heads = cached_kv_heads(problem.seq_k, problem.hd) * group
    paired, mean = paired_heads(heads, count, blocks, group, cached_heads), tiles.mean(axis=0)
    pairs = paired * count // 2
    items, each = heads * count - pairs, np.zeros((per_sm * sms, 4))
    if by_length and problem.causal and items - pairs < _MOST_ROUNDS * blocks:
        each[:blocks] = pairs // blocks * 2 * mean
        for round_ in range(pairs // blocks, math.ceil(items / blocks)):
            lone = np.arange(round_ * blocks, min((round_ + 1) * blocks, items)) - pairs
            dealt = tiles[np.maximum(lone, 0) // (heads - paired) * len(tiles) // count]
            dealt[lone < 0] = 2 * mean
            each[:blocks][:: -1 if round_ & 1 else 1][: len(lone)] += dealt
    else:
        longest = tiles[tiles[:, 0].argmax()]
        each[:blocks] = longest + np.outer((heads * count - 1 - np.arange(blocks)) // blocks, mean)
    return each.reshape(per_sm, sms, 4)
