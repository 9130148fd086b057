"""Chooses the variants of a bundle for `tune qualify`, before anything is known of the card."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fmhatune.build.provider import KernelProvider
from fmhatune.catalog.families import SM_COUNTS
from fmhatune.catalog.space import Narrowing
from fmhatune.errors import UsageError
from fmhatune.estimate.analytic import prior_for
from fmhatune.qualify.knob_values import KnobValues, Setting
from fmhatune.qualify.problems import GRID, HEADLINE, ONE_FOR_EACH_SPEC, P_PATH, PACKED
from fmhatune.qualify.steps import packed_configs
from fmhatune.records import Variant, config_key
from fmhatune_kernels.problem import Problem


def variants_to_bundle(provider: KernelProvider, arch: str, narrowing: Narrowing, trials: int) -> list[Variant]:
    """Every variant that the steps ask for by name, and `trials` for each spec's searches, with the default first.

    Each of the searches' comes with its twins on the other paths of P, so that both paths get a fair choice.
    """
    values = KnobValues(provider, arch, HEADLINE.spec, narrowing)
    variants, covered = [], set[Setting]()
    for problem in ONE_FOR_EACH_SPEC:
        space = provider.space(arch, problem.spec, narrowing)
        uncovered = [setting for setting in values.settings if setting not in covered]
        named = [space.default, *values.with_each(problem.spec, space.default, uncovered)]
        covered.update(setting for config in named for setting in config.items())
        favoured = space.spread(0, prior=prior_for(provider.family(arch), problem))
        paths = [(P_PATH, path) for path in values.knobs[P_PATH]]
        twins = (twin for config in favoured for twin in values.with_each(problem.spec, config, paths))
        configs = {config_key(config): config for config in (*named, *itertools.islice(twins, trials))}
        variants += [Variant(arch, problem.spec, config) for config in configs.values()]
    return variants + [Variant(arch, PACKED[0].spec, config) for config in packed_configs(values)]


def fa4_for_the_grid(
    provider: KernelProvider, arch: str, say: Callable[[str], None]
) -> dict[tuple[str, Problem], Path]:
    """Builds FlashAttention-4 for each cell and each usual card, in parallel. Gives the commonest card's folders."""

    def build(problem: Problem) -> Path | None:
        try:
            commonest, *_ = (provider.fetch_fa4(arch, problem, sm_count) for sm_count in SM_COUNTS[arch])
        except UsageError as error:
            say(f"the bundle goes without FlashAttention-4 for {problem}: {error}")
            return None
        if commonest:
            say(f"built FlashAttention-4 for {problem}")
        return commonest

    threads = ThreadPoolExecutor(provider.jobs)
    try:
        return {(arch, each): folder for each, folder in zip(GRID, threads.map(build, GRID), strict=True) if folder}
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
