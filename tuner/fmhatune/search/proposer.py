"""Chooses the next variant to try. The Optuna study lives in memory, and is rebuilt from the store on each run."""

import math
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from fmhatune.records import Result
from fmhatune.space import Point, Space, is_ordered
from fmhatune_kernels.family import Config

_SEEDS = 2**32


class Proposer:
    """Never names an illegal config, nor one twice.

    The first `openers` come from `opening`. Then Optuna's suggestions alternate with the leader's neighbours: TPE
    finds where knobs help only together, but is slow to try the single steps that are left around a good config.
    """

    def __init__(self, space: Space, history: Sequence[Result], opening: Iterator[Config], openers: int, seed: int):
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._opening, self._openers = space, opening, openers
        self._taken: set[Point] = set()
        self._lowest_cost, self._leader = math.inf, space.default
        # Optuna sees each value's place in its knob, as a number where the values have an order.
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1)
            if is_ordered(values)
            else CategoricalDistribution(range(len(values)))
            for name, values in space.knobs.items()
        }
        # The same seed after a resume would repeat the first suggestions.
        sampler = optuna.samplers.TPESampler(seed=(seed + len(history)) % _SEEDS, n_startup_trials=min(openers, 5))
        self._study = optuna.create_study(direction="minimize", sampler=sampler)
        for result in history:
            self.learn(result)

    @property
    def taken(self) -> int:
        return len(self._taken)

    def propose(self) -> Config | None:
        """None once the space has run out."""
        if self.taken >= len(self._space):
            return None
        if self.taken < self._openers or self._space.point(self._space.default) not in self._taken:
            config = next(c for c in self._opening if self._space.point(c) not in self._taken)
        else:
            config = (self._step() if self.taken % 2 else None) or self._suggest()
        self._taken.add(self._space.point(config))
        return config

    def _step(self) -> Config | None:
        return next((c for c in self._space.neighbours(self._leader) if self._space.point(c) not in self._taken), None)

    def _suggest(self) -> Config:
        """A suggestion may be illegal or a repeat. The nearest config that is neither runs, and Optuna learns of it."""
        trial = self._study.ask(self._distributions)
        self._study.tell(trial, state=TrialState.FAIL)
        wished = {name: self._space.knobs[name][place] for name, place in trial.params.items()}
        config = self._space.nearest(wished, without=self._taken)
        assert config is not None
        return config

    def learn(self, result: Result) -> None:
        self._taken.add(self._space.point(result.config))
        places = {name: values.index(result.config[name]) for name, values in self._space.knobs.items()}
        cost = result.score_us or (result.estimated_tflops and 1 / result.estimated_tflops)
        if cost and cost < self._lowest_cost:
            self._lowest_cost, self._leader = cost, result.config
        # Told FAIL, TPE learns nothing from a trial. PRUNED steers it away.
        value, state = (math.log(cost), TrialState.COMPLETE) if cost else (None, TrialState.PRUNED)
        self._study.add_trial(
            optuna.trial.create_trial(params=places, distributions=self._distributions, value=value, state=state)
        )
