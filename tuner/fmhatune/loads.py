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
_MOST_TURNS = 128  # With more, the blocks' loads are as good as equal.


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


def _ranks(heads: int, count: int, paired: int, blocks: int) -> NDArray[np.intp]:
    """By block and turn, a causal tile's place from the end of its head. It is -1 where the block takes none."""
    head, place = np.divmod(np.arange(paired * count), count)
    place = np.where(head & count & 1, count - 1 - place, place)
    pairs, lone = np.where(place & 1, count - 1 - place // 2, place // 2), np.arange((heads - paired) * count)
    items = np.concatenate([pairs.reshape(-1, 2), np.stack([lone // (heads - paired), np.full_like(lone, -1)], axis=1)])
    rounds = np.pad(items, ((0, -len(items) % blocks), (0, 0)), constant_values=-1).reshape(-1, blocks, 2)
    rounds[1::2] = rounds[1::2, ::-1]
    return np.concatenate(rounds, axis=1)


@lru_cache(maxsize=1024)
def loads(problem: Problem, span: int, keys: int, sms: int, per_sm: int, by_length: bool, least: int = 0) -> Loads:
    """By the block's place on its SM, and then by SM. A causal tile that another follows lasts `least` steps or more.

    With one tile a block the hardware deals, and if the longest go first it ends up much as persistent blocks do.
    """
    count, heads = math.ceil(problem.seq / span), problem.batch * problem.heads
    tiles, blocks = _tiles(problem, span, keys, count), min(sms * per_sm, heads * count)
    each = np.zeros((per_sm * sms, 4))
    if by_length and problem.causal and heads * count < _MOST_TURNS * blocks:
        group = problem.heads // problem.kv_heads
        paired = paired_heads(heads, count, blocks, group, cached_kv_heads(problem.seq_k, problem.hd) * group)
        ranks = _ranks(heads, count, paired, blocks)
        taken = ranks >= 0
        dealt = tiles[ranks * len(tiles) // count] * taken[..., None]
        followed = taken & (taken.cumsum(axis=1) < taken.sum(axis=1, keepdims=True))
        dealt[..., 0] = np.maximum(dealt[..., 0], least * followed)
        each[:blocks] = dealt.sum(axis=1)
    else:
        longest = tiles[tiles[:, 0].argmax()]
        each[:blocks] = longest + np.outer((heads * count - 1 - np.arange(blocks)) // blocks, tiles.mean(axis=0))
    return each.reshape(per_sm, sms, 4)
