"""The few configs that serve many tuned shapes nearly as well as each one's own best."""

import math
from collections.abc import Mapping, Sequence

from fmhatune.records import Result, config_key

MOST_CONFIGS, GOOD_ENOUGH = 4, 0.01

# For one shape: each config that passed there, by key, with its time over the best's.
Regrets = Mapping[str, float]


def regrets(best: Result, trials: Sequence[Result]) -> Regrets:
    """Finalists are compared by their final race, and the rest by their trials."""

    def regret(trial: Result) -> float:
        if trial.finalist and trial.time_us and best.time_us:
            return trial.time_us / best.time_us
        if trial.score_us and best.score_us:
            return trial.score_us / best.score_us
        return (best.estimated_tflops or 1) / (trial.estimated_tflops or best.estimated_tflops or 1)

    passed = sorted((trial for trial in trials if trial.status == "ok"), key=lambda trial: trial.rank, reverse=True)
    return {config_key(trial.config): max(regret(trial), 1 + 1e-6) for trial in passed} | {config_key(best.config): 1}


def _shortfall(shapes: Sequence[Regrets], keys: Sequence[str]) -> tuple[int, float, float]:
    """The shapes on which none of the configs was tried, then the worst regret and the total on the others."""
    least = [min(shape.get(key, math.inf) for key in keys) for shape in shapes]
    known = [regret for regret in least if regret < math.inf]
    return len(least) - len(known), max(known), sum(known)


def cover(shapes: Sequence[Regrets]) -> list[str]:
    """Chosen greedily, so the first is the best all-rounder. More than four only if a shape would have none."""
    candidates, chosen = sorted({key for shape in shapes for key in shape}), list[str]()
    while True:
        chosen.append(min(candidates, key=lambda key: _shortfall(shapes, [*chosen, key])))
        uncovered, worst, _ = _shortfall(shapes, chosen)
        if not uncovered and (worst <= 1 + GOOD_ENOUGH or len(chosen) >= MOST_CONFIGS):
            return chosen
