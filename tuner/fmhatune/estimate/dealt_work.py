"""The work of a batch whose sequences differ, counted from their lengths as the prefill kernels' planner counts it."""

import math
from collections import Counter
from functools import lru_cache

from fmhatune_kernels.prefill.dealing import LONG_SPLITS, MOST_SPLITS, SHORT_ROWS, Dealing, Load
from fmhatune_kernels.problem import Problem


def _steps(problem: Problem, lengths: tuple[int, int], tokens: range, tile_n: int) -> int:
    """The KV tiles that these `tokens` of a sequence see."""
    (queries, keys), (left, right) = lengths, problem.reach
    first, end = max(tokens.start + keys - queries - left, 0), min(tokens.stop + keys - queries + right, keys)
    return max(math.ceil((end - first) / tile_n), 1)


@lru_cache(maxsize=1024)
def load_of(problem: Problem, tile_m: int, tile_n: int, packed_heads: bool) -> Load:
    """The problem's steps before any split. Unless heads are packed, each has work tiles of its own."""
    group = problem.heads // problem.kv_heads if packed_heads else 1
    counts = Counter(problem.lengths) if problem.varlen else {(problem.seq, problem.seq_k): problem.batch}
    all_steps = long_steps = 0.0
    long_tiles, extremes = 0, []
    for (queries, keys), count in counts.items():
        tiles, tokens = math.ceil(queries * group / tile_m) * count * problem.heads // group, math.ceil(tile_m / group)
        ends = [
            _steps(problem, (queries, keys), range(at, at + tokens), tile_n) for at in (0, max(queries - tokens, 0))
        ]
        all_steps += tiles * sum(ends) / 2
        if queries * group > SHORT_ROWS:
            long_steps += tiles * sum(ends) / 2
            long_tiles += tiles
            extremes += ends
    return Load(all_steps, long_steps, long_tiles, max(extremes, default=1), min(extremes, default=1))


def long_steps(load: Load, dealing: Dealing, ctas: int) -> float:
    """How many steps a CTA spends on the long sequences, with the splits that the planner would give them."""
    if not load.long_tiles:
        return 0.0
    most = min(LONG_SPLITS, math.ceil(load.longest / dealing.least_split_steps))
    choices = [dealing.splits] if dealing.splits else range(2, most + 1)
    allowed = [splits for splits in choices if dealing.has_room(load, splits, ctas)]
    alone = load._replace(all_steps=load.long_steps)
    tried = allowed if dealing.splits and allowed else [1, *allowed]
    return float(min(dealing.launch_steps(alone, splits, ctas) for splits in tried))


def longest_short_item(problem: Problem, load: Load, dealing: Dealing, ctas: int) -> float:
    """The steps of a short sequence's longest item, before which no launch ends."""
    if load.all_steps == load.long_steps:
        return 0.0
    steps = _steps(problem, (1, problem.seq_k), range(1), dealing.tile_n)
    if dealing.splits:
        return steps / dealing.splits
    return float(min(max(dealing.short_split_steps(load, ctas), dealing.least_split_steps, steps / MOST_SPLITS), steps))
