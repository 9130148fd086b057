"""The real search on landscapes that a GPU recorded."""

import shutil
import statistics
from pathlib import Path

import pytest

from fmhatune.devices.replay import Landscape, ReplayGpu, ReplayProvider
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget, Search
from fmhatune.store.results import Store

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", ["chunk", "encoder", "prefill", "prompts", "shard", "vision"])
def test_25_trials_end_with_a_winner_within_one_percent(name, warm):
    landscape = Landscape.read(ROOT / "benchmarks" / "landscapes" / f"{name}.json")
    if warm:
        shutil.copy(ROOT / "results.db", "results.db")
    provider, problem = ReplayProvider(landscape), landscape.problem
    with TuningContext(provider, landscape.arch, ReplayGpu(landscape)) as context:
        space = provider.space(context.arch, problem.spec, {})
        best = Search(context, Store(Path("results.db")), context.study(problem), space).run(Budget(25)).best
    assert landscape.times_us[landscape.point(best.config)] <= 1.01 * landscape.best_us
    assert best.study.gpu.startswith("Replay of")


@pytest.mark.parametrize("seed", range(6))
def test_lucky_trials_do_not_add_up_in_the_scores(seed):
    landscape = Landscape.read(ROOT / "benchmarks" / "landscapes" / "chunk.json")  # the noisiest
    provider, problem = ReplayProvider(landscape), landscape.problem
    with TuningContext(provider, landscape.arch, ReplayGpu(landscape, seed)) as context:
        search = Search(
            context, Store(Path("results.db")), context.study(problem), provider.space(context.arch, problem.spec, {})
        )
        trials = search.run(Budget(40), final=False).trials
    errors = [each.score_us / landscape.times_us[landscape.point(each.config)] for each in trials if each.score_us]
    assert statistics.median(errors[-10:]) == pytest.approx(errors[0], rel=0.04)
