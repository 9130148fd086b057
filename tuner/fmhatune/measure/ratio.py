"""What samples allow one to say. Two contenders are compared round by round, which cancels the card's drift."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fmhatune.records import Timing

RISK = 0.05
MIN_EFFECT = 0.01
_CLEAR_LOSS, _CLEAR_ROUNDS = 1.03, 3

Change = Literal["faster", "same", "slower", "undecided"]


class Interval(NamedTuple):
    median: float
    low: float
    high: float


def median_interval(values: Sequence[float], risk: float = RISK) -> Interval:
    """The median with the sign test's interval, which assumes nothing of the noise's shape.

    With too few values for that, their range.
    """
    ordered, count, outside, ways = sorted(values), len(values), 0, 1
    while (ways := ways + math.comb(count, outside + 1)) / 2**count <= risk / 2:
        outside += 1
    return Interval(statistics.median(ordered), ordered[outside], ordered[-1 - outside])


def time_ratio(one: Timing, other: Timing, risk: float = RISK) -> Interval:
    """`one`'s time over `other`'s, in the same race."""
    return median_interval([a / b for a, b in zip(one.samples_us, other.samples_us, strict=True)], risk)


def change(ratio: Interval, effect: float = MIN_EFFECT) -> Change:
    """The verdict on a new time over an old one. A difference must be both sure and large enough to matter."""
    if ratio.low > 1 and ratio.median >= 1 + effect:
        return "slower"
    if ratio.high < 1 and ratio.median <= 1 / (1 + effect):
        return "faster"
    return "same" if 1 / (1 + effect) < ratio.low and ratio.high < 1 + effect else "undecided"


def clearly_lost(own: Sequence[float], leader: Sequence[float]) -> bool:
    return len(own) >= _CLEAR_ROUNDS and all(a > _CLEAR_LOSS * b for a, b in zip(own, leader, strict=True))
