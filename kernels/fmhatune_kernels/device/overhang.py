"""Where the causal tiles of a ragged sequence start. It needs no DSL, so the estimate reads it too."""

import math
from typing import Any


def overhang(seq: Any, seq_k: Any, span: int, rows: int, keys: int) -> Any:
    """The rows by which tiles of `span` start early, so that the one with idle warpgroups is the first and shortest.

    It is the least multiple of a warpgroup's `rows` that saves as many blocks of `keys` as the most would. To start
    earlier still would only push the diagonal across one more block, which must then be masked.
    """
    grain = math.gcd(span, keys)
    spare = span - 1 - (seq + span - 1) % span
    most = spare // rows * rows
    slack = grain - 1 - (seq_k + spare - most + grain - 1) % grain
    least = most - slack // rows * rows
    return least * (least > 0)
