"""The real search on landscapes that a GPU recorded."""

import shutil
from pathlib import Path

import pytest

from fmhatune.devices.replay import Landscape, ReplayGpu, ReplaySupply
from fmhatune.search.loop import Budget, Search
from fmhatune.search.workshop import Workshop
from fmhatune.store.results import Store

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", ["chunk", "encoder", "prefill", "prompts", "shard", "vision"])
def test_25_trials_end_with_a_winner_within_one_percent(name, warm):
    landscape = Landscape.read(ROOT / "benchmarks" / "landscapes" / f"{name}.json")
    if warm:
        shutil.copy(ROOT / "results.db", "results.db")
    supply, problem = ReplaySupply(landscape), landscape.problem
    with Workshop(supply, landscape.arch, ReplayGpu(landscape)) as shop:
        space = supply.space(shop.arch, problem.spec, {})
        best = Search(shop, Store(Path("results.db")), shop.study(problem), space).run(Budget(25)).best
    assert landscape.times_us[landscape.point(best.config)] <= 1.01 * landscape.best_us
    assert best.study.gpu.startswith("Replay of")
