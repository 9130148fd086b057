"""Compares two contenders round by round, which cancels the card's drift."""

import math
import statistics
from typing import NamedTuple

from fmhatune.records import Timing


class Ratio(NamedTuple):
    median: float
    low: float
    high: float


def time_ratio(one: Timing, other: Timing) -> Ratio:
    """`one`'s time over `other`'s. The 95% interval is the sign test's, which assumes nothing of the noise's shape."""
    ratios = sorted(a / b for a, b in zip(one.samples_us, other.samples_us, strict=True))
    count, outside, ways = len(ratios), 0, 1
    while (ways := ways + math.comb(count, outside + 1)) * 40 <= 2**count:
        outside += 1
    return Ratio(statistics.median(ratios), ratios[outside], ratios[-1 - outside])
