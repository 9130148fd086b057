"""Finds a row that sums up the others, which would otherwise be tuned as the heaviest problem of all."""

import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fmhatune.workload.cells import SIZES

Values = Mapping[str, Any]

_TOTAL = re.compile(r"\W*((grand|sub)[ -]?)?totals?\W*(\(.*\))?|\S+ total")
# A workload may well name a problem so, and these count only if the numbers agree.
_SUM = re.compile(r"\b(sum|totals?|all|overall)\b")
_MEAN = re.compile(r"\b(mean|average|avg)\b")


def _columns_made_by(rule: Callable[[list[float]], float], last: Values, above: Sequence[Values]) -> list[str]:
    """The columns in which `last` has a number, if each is the `rule` of the numbers above it. Otherwise none."""
    names = [name for name in (*SIZES, "weight") if name in last]
    for name in names:
        numbers = [row[name] for row in above if name in row]
        rounding = 0 if name == "weight" else 0.5
        if len(numbers) < 2 or not math.isclose(rule(numbers), last[name], rel_tol=1e-6, abs_tol=rounding):
            return []
    return names


def is_called_total(label: str) -> bool:
    return bool(_TOTAL.fullmatch(label))


def is_sum(last: Values, above: Sequence[Values]) -> bool:
    """Whether each number of a row is the sum of those above. That may be chance, as with lengths of 1k, 2k and 3k."""
    return bool(_columns_made_by(math.fsum, last, above))


def is_summary(label: str, last: Values, above: Sequence[Values]) -> bool:
    """Whether a row is the sum or mean of those above beyond fair doubt: by its label too, or by its weight."""
    if _MEAN.search(label) and _columns_made_by(statistics.fmean, last, above):
        return True
    return is_sum(last, above) and ("weight" in last or bool(_SUM.search(label)))
