"""An Optuna sampler that starts from the estimate, and names only legal configs that have not been tried."""

import math
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from fmhatune.catalog.space import Point, Space, is_ordered
from fmhatune.search.surrogate import Surrogate, Vector
from fmhatune_kernels.family import Config

# A config, and by how much the logarithm of its time on another shape was over the estimate's.
Hint = tuple[Config, float]

_PROMISING, _RANDOM = 3000, 1500  # candidates taken from a large space
_MOST_OBSERVED = 400
_DARING = 1.5  # deviations by which a config gets the benefit of the doubt
_WORST_ERROR = 0.25  # A kernel that spills or fails says little of its neighbours, so it counts as no worse than this.
_WORTHWHILE, _HOPELESS = 0.01, 0.1
_FIRST_TRIALS = 12


class PriorSampler(optuna.samplers.BaseSampler):
    """Chooses configs by a prior and what the trials add to it.

    `prior` gives the logarithm of a config's estimated time, and trials hold the logarithm of the measured one.

    The `openers` go first. Every third trial after that goes to a named value that no trial has had yet, so that the
    estimate alone never rules out a whole technique. A value that a hint has had waits for the first few trials.
    The trials before those go to a number beside the leader's, if no trial has had it and it is not hopeless.
    """

    def __init__(
        self,
        space: Space,
        prior: Callable[[Config], float],
        openers: Sequence[Config],
        hints: Sequence[Hint] = (),
        known: Iterable[Config] = (),
        seed: int = 0,
    ) -> None:
        self._space, chance = space, random.Random(seed)
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in space.knobs.items()
        }
        hints = [(config, error) for config, error in hints if config in space]
        # The seed breaks ties, of which there are many, and all are ties when there is no estimate.
        priors = {point: prior(space.config(point)) for point in space.points}
        self._everything = sorted(chance.sample(space.points, len(space)), key=priors.__getitem__)
        self._openers = [space.point(config) for config in openers if config in space]
        special = [*known, *(config for config, _ in hints), *space.neighbours(space.default)]
        some = [*self._everything[:_PROMISING], *chance.sample(space.points, min(_RANDOM, len(space)))]
        self._points = list(dict.fromkeys([*some, *self._openers, *map(space.point, special)]))
        self._index = {point: index for index, point in enumerate(self._points)}
        self._model = Surrogate(space, self._points, np.array([priors[point] for point in self._points]))
        self._hinted_points = [space.point(config) for config, _ in hints]
        self._hinted = _tamed([error for _, error in hints])
        for point in self._hinted_points:
            self._model.add(self._index[point], hint=True)
        self.settled = False

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        raise ValueError(f"{param_name} is no knob of this space")

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        earlier = [each for each in study.get_trials(deepcopy=False) if each.number != trial.number]
        tried = [self._space.point(each.params) for each in earlier]
        taken = set(tried)
        opener = next((point for point in self._openers if point not in taken), None)
        return self._space.config(opener or self._choose(earlier, tried, taken))

    def _choose(self, earlier: Sequence[FrozenTrial], tried: Sequence[Point], taken: set[Point]) -> Point:
        free = np.array([point not in taken for point in self._points])
        if not free.any():
            return next(point for point in self._everything if point not in taken)
        mean, deviation = self._predict(earlier[:_MOST_OBSERVED], tried)
        hope = np.where(free, mean - _DARING * deviation, np.inf)
        timed = ((each.value, place) for place, each in enumerate(earlier) if each.value is not None)
        best, leader = min(timed, default=(math.inf, 0))
        self.settled = bool(hope.min() > best - _WORTHWHILE)
        if len(tried) % 3 == 2 and (novel := self._with_a_new_value(tried)) is not None:
            hope = np.where(novel, hope, np.inf)
        elif len(tried) % 3 == 1 and len(tried) > 1:
            beside = self._with_a_number_beside(tried[leader], tried) & (hope < best + _HOPELESS)
            hope = np.where(beside, hope, np.inf) if beside.any() else hope
        return self._points[int(hope.argmin())]

    def _predict(self, earlier: Sequence[FrozenTrial], tried: Sequence[Point]) -> tuple[Vector, Vector]:
        indices = [self._index[point] for point in tried[: len(earlier)]]
        for index in indices[len(self._model) - len(self._hinted) :]:
            self._model.add(index)
        errors: list[float | None] = [
            None if each.state is TrialState.RUNNING else math.inf if each.value is None else each.value - prior
            for each, prior in zip(earlier, self._model.prior[indices], strict=True)
        ]
        mean, deviation = self._model.predict([*self._hinted, *_tamed(errors)])
        return mean + _level(errors), deviation

    def _with_a_new_value(self, tried: Sequence[Point]) -> Any:
        seen = [*tried, *self._hinted_points] if len(tried) < _FIRST_TRIALS else tried
        for column, values in enumerate(self._space.knobs.values()):
            if not is_ordered(values):
                had = {point[column] for point in seen}
                if (novel := np.array([point[column] not in had for point in self._points])).any():
                    return novel
        return None

    def _with_a_number_beside(self, leader: Point, tried: Sequence[Point]) -> NDArray[np.bool_]:
        beside = np.zeros(len(self._points), bool)
        for column, values in enumerate(self._space.knobs.values()):
            place, had = values.index(leader[column]), {point[column] for point in tried}
            if is_ordered(values) and (new := set(values[max(place - 1, 0) : place + 2]) - had):
                beside |= [point[column] in new for point in self._points]
        return beside


def _level(errors: Sequence[float | None]) -> float:
    return statistics.median([error for error in errors if error is not None and error < math.inf] or [0.0])


def _tamed(errors: Sequence[float | None]) -> list[float | None]:
    """The errors less their median, with the worst capped."""
    level = _level(errors)
    return [None if error is None else min(error - level, _WORST_ERROR) for error in errors]
