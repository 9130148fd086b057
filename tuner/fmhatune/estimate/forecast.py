"""How configs compare on a shape that was not tuned: by the estimate, corrected by its errors on tuned shapes nearby.

Speed jumps with the length, as the tiles divide among the SMs. The estimate's error varies far less.
"""

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fmhatune.catalog.families import current_family, families_of, family_of
from fmhatune.catalog.space import is_legal
from fmhatune.estimate.analytic import seconds
from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import Config, generator_of
from fmhatune_kernels.problem import Problem, Spec

FAR = 3.0  # doublings, beyond which a tuned shape says nothing of another
FORECAST_ERROR = 0.01
_MOST_NEAR = 8
_OWN_ERROR = 0.5  # Part of a shape's error is its own, so even the nearest does not outweigh all others.
_SWING = 0.8  # So much of the estimate's ups and downs from length to length shows in sustained timings.
_UNTRIED = 0.05  # A config counts as so much slower where it was not tried.


class Tuned(NamedTuple):
    problem: Problem
    speeds: list[float]  # of each config, over this shape's best; 0 where it was not tried


def _measures(problem: Problem) -> tuple[float, ...]:
    keys = min(problem.seq_k, sum(problem.reach) + 1)
    return math.log2(problem.seq) / 2, math.log2(keys) / 2, math.log2(problem.batch * problem.heads) / 4


def distance(one: Problem, other: Problem) -> float:
    """How far apart two shapes are, in doublings of the length. The heads in a batch count a quarter as much."""
    return sum(abs(a - b) for a, b in zip(_measures(one), _measures(other), strict=True))


def _weight(problem: Problem, other: Problem) -> float:
    """How much a tuned shape counts in another's forecast.

    The estimate's errors change with the heads in a batch more than `distance` allows for.
    """
    heads_apart = math.log2(problem.batch * problem.heads / (other.batch * other.heads)) / 2
    return 1 / (distance(problem, other) ** 2 + heads_apart**2 + _OWN_ERROR)


def kernel_costs(arch: str, source_hash: str, spec: Spec, configs: Sequence[Config]) -> tuple[KernelCost, ...] | None:
    """What the estimate knows of each config. None if it does not know them all, as for another source's kernels."""
    if current_family(arch, source_hash) is None:
        return None
    kernels = []
    for config in configs:
        if not is_legal(families_of(arch), spec, config):
            return None
        if (kernel := family_of(arch, generator_of(config)).cost_of(spec, config)) is None:
            return None
        kernels.append(kernel)
    return tuple(kernels)


@lru_cache(maxsize=1024)
def _estimates(problem: Problem, kernels: tuple[KernelCost, ...], sms: int | None) -> list[float]:
    return [_SWING * math.log(seconds(problem, kernel.on(sms))) for kernel in kernels]


def _errors(shape: Tuned, estimates: list[float]) -> list[float | None]:
    errors = [-math.log(speed) - each if speed else None for speed, each in zip(shape.speeds, estimates, strict=True)]
    level = statistics.median([error for error in errors if error is not None] or [0.0])
    return [None if error is None else error - level for error in errors]


def forecast(
    problem: Problem, tuned: Sequence[Tuned], kernels: tuple[KernelCost, ...], sms: int | None = None
) -> list[float]:
    """Each config's time over the best's. It is infinite for one that was tried on no shape nearby."""
    nearest = sorted(((distance(problem, shape.problem), shape) for shape in tuned), key=lambda pair: pair[0])
    near = [(_weight(problem, shape.problem), shape) for apart, shape in nearest[:_MOST_NEAR] if apart <= FAR]
    rows = [(weight, _errors(shape, _estimates(shape.problem, kernels, sms))) for weight, shape in near]
    everywhere, times = sum(weight for weight, _ in near), []
    for index, estimate in enumerate(_estimates(problem, kernels, sms)):
        known = [(weight, error) for weight, errors in rows if (error := errors[index]) is not None]
        if tried := sum(weight for weight, _ in known):
            error = sum(weight * error for weight, error in known) / tried
            times.append(math.exp(estimate + error + _UNTRIED * (1 - tried / everywhere)))
        else:
            times.append(math.inf)
    return [time if time == math.inf else time / min(times) for time in times]


def favourite(times: Sequence[float], near: Sequence[Tuned]) -> int:
    """The config with the best forecast. A lead within the error is no lead over one that was faster on every shape."""
    close = [index for index, time in enumerate(times) if time <= min(times) + FORECAST_ERROR]

    def is_outdone(index: int) -> bool:
        return any(all(shape.speeds[other] > shape.speeds[index] for shape in near) for other in close)

    return min(close, key=lambda index: (is_outdone(index), times[index]))
