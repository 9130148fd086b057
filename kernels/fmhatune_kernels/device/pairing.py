"""How many heads' causal tiles a persistent kernel takes in pairs. It needs no DSL, so the estimate reads it too."""

from collections.abc import Callable
from typing import Any

# The K and V of the heads that run together should stay in the L2, of which one SM reaches half directly.
L2_SHARE = 20 * 2**20
_ENOUGH_READERS = 4  # of one head's K and V at a time, for device memory to keep up


def _pick(condition: Any, one: Any, other: Any) -> Any:
    return one if condition else other


def cached_kv_heads(seq_k: Any, hd: Any, pick: Callable[..., Any] = _pick) -> Any:
    """How many fit in `L2_SHARE`, or 1. A key and its value take 4 bytes a column."""
    fitting = L2_SHARE // 4 // hd // seq_k
    return pick(fitting > 0, fitting, 1)


def paired_heads(
    heads: Any, tiles_per_head: Any, blocks: Any, group: Any, cached_heads: Any, pick: Callable[..., Any] = _pick
) -> Any:
    """Enough to fill all but the last of the whole rounds of pairs. Their tiles are an even number, and a head is left.

    The rest go singly, which evens out the blocks' work but has more heads running at once. If that would overrun the
    L2 to save less than half a round, all that can are paired. `cached_heads` fit in `L2_SHARE`.
    """
    rounds, rest = heads * tiles_per_head // (2 * blocks), heads * tiles_per_head % (2 * blocks)
    step = 1 + (tiles_per_head & 1)
    most = (heads - 1) // step * step
    tiles = 2 * blocks * pick(rounds > 0, rounds - 1, 0)
    enough = (tiles + step * tiles_per_head - 1) // (step * tiles_per_head) * step
    lone = heads - enough
    overruns = (lone > 2 * cached_heads) & (lone * _ENOUGH_READERS > blocks * group)
    return pick((enough > most) | (overruns & (rounds > 0) & (rest > blocks)), most, enough)
