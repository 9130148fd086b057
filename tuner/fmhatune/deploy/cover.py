"""The few configs that serve many tuned shapes, and those between them, nearly as well as each one's own best."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fmhatune.estimate.forecast import FORECAST_ERROR, Tuned, forecast, kernel_costs
from fmhatune.records import Result, Study, config_key
from fmhatune.store.listing import Passed
from fmhatune_kernels.problem import FIELDS, Problem

MOST_CONFIGS, GOOD_ENOUGH = 4, 0.01
_WORTH_A_PLACE = 0.002  # Even a small gain in a forecast may hide a larger.
_MOST_UNTUNED, _MOST_FORECAST = 100, 100
_NEAR = 8  # tuned shapes at most, whose estimates a forecast needs beside its own
_JUST_BEHIND = 1 + 1e-6  # The best keeps its shape in a tie.
_HOPELESS = 1.15  # A config that is so far behind on every tuned shape is not forecast.

# For one shape: each config that passed there, by key, with its time over the best's.
Regrets = Mapping[str, float]


def regrets(best: Result, trials: Sequence[Passed], doubt: float = 0) -> Regrets:
    """Each config's time over the best's: by the final race for finalists, and by their trials for the rest.

    A gap that the final could not tell from noise counts only as far as the trials saw it too. With calls of 10 ms it
    can be 5%. A config counts as slower than its trial by the share `doubt`.
    """

    def regret(trial: Passed) -> float:
        scored = trial.score_us / best.score_us if trial.score_us and best.score_us else math.inf
        scored = max(scored, _JUST_BEHIND) * (1 + doubt)
        if trial.tied is not None and trial.time_us and best.time_us:
            return min(trial.time_us / best.time_us, scored if trial.tied else math.inf)
        if scored < math.inf:
            return scored
        return (best.estimated_tflops or 1) / (trial.estimated_tflops or best.estimated_tflops or 1)

    return {trial.key: max(regret(trial), _JUST_BEHIND) for trial in trials} | {config_key(best.config): 1}


def proven_regrets(best: Result, trials: Sequence[Passed]) -> Regrets:
    """The regrets by which a table's configs are chosen. After a final in long turns, no trial alone is good enough.

    A trial's short turns share one clock, so it cannot see what a config's energy costs at the power cap.
    """
    return regrets(best, trials, GOOD_ENOUGH if best.study.long_turns else 0)


def _between(shapes: Iterable[Problem], count: int) -> Iterator[Problem]:
    """Shapes at even steps of the way between neighbours that differ only in their lengths and batches.

    A config may win in a narrow band of lengths alone, so the fewer the neighbours, the finer the steps.
    """

    def rest(problem: Problem) -> list[object]:
        return [getattr(problem, name) for name in FIELDS if name not in ("seq", "seq_k", "batch")]

    in_line = sorted(shapes, key=lambda problem: (problem.heads, problem.kv_heads, problem.seq_k, problem.seq))
    gaps = [(a, b) for a, b in pairwise(in_line) if rest(a) == rest(b)]
    for step in range(count if gaps else 0):
        gap, part = divmod((step + 0.5) * len(gaps) / count, 1)
        one, other = gaps[int(gap)]
        ends = [(one.seq, other.seq), (one.seq_k, other.seq_k), (one.batch, other.batch)]
        seq, seq_k, batch = (int(a * (b / a) ** part) for a, b in ends)
        yield replace(one, seq=seq, seq_k=seq_k, batch=batch)


def untuned(study: Study, shapes: Mapping[Problem, Regrets], most_estimates: int | None = None) -> list[Regrets]:
    """Forecasts for shapes between the tuned ones: fewer of them, if they would take more than `most_estimates`."""
    least: dict[str, float] = {}
    for shape in shapes.values():
        for key, regret in shape.items():
            least[key] = min(regret, least.get(key, math.inf))
    keys = sorted((key for key in least if least[key] < _HOPELESS), key=lambda key: (least[key], key))[:_MOST_FORECAST]
    count = _MOST_UNTUNED
    if most_estimates is not None:
        estimated_shapes = most_estimates // len(keys)
        count = min(count, max(estimated_shapes - len(shapes), estimated_shapes // (1 + _NEAR)))
    if not (kernels := kernel_costs(study.arch, study.source_hash, study.problem.spec, list(map(json.loads, keys)))):
        return []
    tuned = [Tuned(problem, [1 / shape.get(key, math.inf) for key in keys]) for problem, shape in shapes.items()]
    between = (problem for problem in _between(shapes, count) if problem not in shapes)
    forecasts = (forecast(problem, tuned, kernels) for problem in between)
    return [dict(zip(keys, times, strict=True)) for times in forecasts if min(times) < math.inf]


def cover(shapes: Sequence[Regrets], others: Sequence[Regrets] = ()) -> list[str]:
    """Chooses the keys of a table's configs, with the best all-rounder first.

    There are more than four only if one of the `shapes` would have none.

    They are chosen greedily. If the places run out, each may be swapped for a better partner of the others.
    """
    keys, chosen = sorted({key for shape in shapes for key in shape}), list[int]()
    rows = {key: row for row, key in enumerate(keys)}
    table = np.full((len(keys), len(shapes) + len(others)), math.inf)
    for column, shape in enumerate((*shapes, *others)):
        tried = [key for key in shape if key in rows]
        table[[rows[key] for key in tried], column] = [shape[key] for key in tried]
    enough = 1 + np.array([GOOD_ENOUGH] * len(shapes) + [_WORTH_A_PLACE] * len(others))
    errors = np.array([0] * len(shapes) + [FORECAST_ERROR] * len(others))

    def partner(rest: list[int], among: Sequence[int] = range(len(keys))) -> tuple[int, int, bool]:
        """The best config to add to `rest`: it leaves the fewest `shapes` untried, then the least worst regret, then
        the least total. Forecast regrets are given the benefit of their error, so measured ones come first.
        """
        least = np.minimum(table[among], table[rest].min(axis=0, initial=math.inf))
        known, uncovered = np.where(least < math.inf, least, 0), np.isinf(least[:, : len(shapes)]).sum(axis=1)
        best = int(np.lexsort((known.sum(axis=1), (known - errors).max(axis=1), uncovered))[0])
        return among[best], uncovered[best], bool((known[best] <= enough).all())

    while True:
        added, uncovered, served = partner(chosen)
        chosen.append(added)
        if not uncovered and served:
            return [keys[index] for index in chosen]
        if not uncovered and len(chosen) >= MOST_CONFIGS:
            for place in [*range(len(chosen))] * 2:
                chosen[place], *_ = partner(chosen[:place] + chosen[place + 1 :], [chosen[place], *range(len(keys))])
            return [keys[index] for index in dict.fromkeys([partner([], chosen)[0], *chosen])]
