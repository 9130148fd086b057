"""Chooses the next variant to try. The Optuna study lives in memory, and is rebuilt from the store on each run."""

import math
from collections.abc import Sequence
from dataclasses import replace

import optuna
from optuna.trial import TrialState

from fmhatune.catalog.space import Space
from fmhatune.estimate.analytic import prior_for
from fmhatune.operations import flops_of
from fmhatune.records import Result, Study, config_key
from fmhatune.search.sampler import Hint, PriorSampler
from fmhatune.store.choose import nearest_winners
from fmhatune.store.results import Store
from fmhatune_kernels.family import Config, Family

_MOST_HINTS = 64


def _cost(result: Result) -> float | None:
    """The logarithm of a result's microseconds: measured if they were, or else estimated. None if it failed."""
    if result.status != "ok":
        return None
    estimated = result.estimated_tflops and flops_of(result.study.problem) / result.estimated_tflops / 1e6
    return math.log(result.score_us or estimated or 1)


def _hints(store: Store, study: Study, space: Space, family: Family | None) -> tuple[list[Config], list[Hint]]:
    """The winner and the trials of the most similar study. Stale ones will do, since they only guide."""
    bests = store.bests({"arch": [study.arch], "hd": [study.problem.hd], "family": [study.family]})
    own = [best for best in bests if best.generator == space.generator]
    nearest = next((best for best in nearest_winners(own, study.problem) if best.study != study), None)
    if nearest is None:
        return [], []
    prior = prior_for(family, replace(nearest.study.problem, causal=study.problem.causal))
    usable = (trial for trial in store.history(nearest.study) if trial.score_us and trial.config in space)
    trials = sorted(usable, key=lambda trial: trial.rank)[:_MOST_HINTS]
    return [nearest.config], [(trial.config, math.log(trial.score_us or 1) - prior(trial.config)) for trial in trials]


class Proposer:
    """Names the configs to try. The default goes first, then the nearest stored shape's winner, then `untuned`."""

    def __init__(
        self,
        store: Store,
        study: Study,
        space: Space,
        family: Family | None,
        history: Sequence[Result],
        seed: int,
        untuned: Sequence[Config] = (),
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        winners, hints = _hints(store, study, space, family)
        prior, known = prior_for(family, study.problem), [result.config for result in history]
        self._sampler = PriorSampler(space, prior, [space.default, *winners, *untuned], hints, known, seed)
        self._study = optuna.create_study(direction="minimize", sampler=self._sampler)
        self._pending: dict[str, optuna.Trial] = {}
        for result in history:
            value, state = _outcome(result)
            params, distributions = dict(result.config), self._sampler.distributions
            self._study.add_trial(
                optuna.create_trial(params=params, distributions=distributions, value=value, state=state)
            )

    @property
    def settled(self) -> bool:
        """Whether, when the last was chosen, no untried variant had a fair chance to beat the best by 1%."""
        return self._sampler.settled

    def propose(self) -> Config:
        """The next config to try. There must be an untried one left."""
        trial = self._study.ask(self._sampler.distributions)
        self._pending[config_key(trial.params)] = trial
        return trial.params

    def learn(self, result: Result) -> None:
        self._study.tell(self._pending.pop(config_key(result.config)), *_outcome(result))


def _outcome(result: Result) -> tuple[float | None, TrialState]:
    cost = _cost(result)
    return cost, TrialState.PRUNED if cost is None else TrialState.COMPLETE
