"""Which knobs decided a search, by Optuna's PED-ANOVA."""

import warnings
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from fmhatune_kernels.family import Config

_FEWEST = 8


def importances(configs: Sequence[Config], speeds: Sequence[float]) -> dict[str, float]:
    """The importance of each knob that varies, as shares that sum to 1. Empty if there are too few trials to tell."""
    names = [name for name in configs[0] if all(name in config for config in configs)] if configs else []
    values = {name: list(dict.fromkeys(config[name] for config in configs)) for name in names}
    knobs: dict[str, BaseDistribution] = {n: CategoricalDistribution(each) for n, each in values.items() if each[1:]}
    if len(configs) < _FEWEST or not knobs or len(set(speeds)) == 1:
        return {}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler())
    for config, speed in zip(configs, speeds, strict=True):
        study.add_trial(optuna.create_trial(params={n: config[n] for n in knobs}, distributions=knobs, value=speed))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
