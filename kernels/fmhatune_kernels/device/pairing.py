"""How many heads' causal tiles a persistent kernel takes in pairs. It needs no DSL, so the estimate reads it too."""

from collections.abc import Callable
from typing import Any


def paired_heads(heads: Any, tiles_per_head: Any, blocks: Any, least: Callable[[Any, Any], Any] = min) -> Any:
    """Enough to fill all but the last of the whole rounds of pairs. Their tiles are an even number, and a head is left.

    The rest go singly, which evens out the blocks' work but lets fewer of them share K and V in the L2.
    """
    rounds = heads * tiles_per_head // (2 * blocks)
    tiles = 2 * blocks * (rounds - least(rounds, 1))
    step = 1 + (tiles_per_head & 1)
    return step * least((tiles + step * tiles_per_head - 1) // (step * tiles_per_head), (heads - 1) // step)
