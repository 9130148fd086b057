"""How many distinct variants a search needs to come within 1% of a recorded landscape's best: medians over 30 seeds.

python benchmarks/search.py [--kernel-tuner]     the flag shows its strategies instead, after `pip install kernel_tuner`
"""

import contextlib
import io
import json
import random
import shutil
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import optuna

from fmhatune.catalog.space import Point, is_ordered
from fmhatune.devices.replay import Landscape, ReplayGpu, ReplayProvider
from fmhatune.records import Result
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget, Search
from fmhatune.store.results import Store

HERE = Path(__file__).parent
SEEDS, WITHIN = 30, 1.01
KERNEL_TUNER = (
    *("bayes_opt", "diff_evo", "dual_annealing", "firefly_algorithm", "genetic_algorithm"),
    *("greedy_ils", "greedy_mls", "mls", "pso", "simulated_annealing", "hybrid_vndx", "adaptive_tabu_greywolf"),
)


class Found(Exception):
    pass


def good(landscape: Landscape, point: Point) -> bool:
    return (landscape.times_us.get(point) or float("inf")) <= WITHIN * landscape.best_us


def count(landscape: Landscape, tried: Iterable[Point]) -> int:
    """Repeats and illegal configs are free. A search that gives up is charged the whole landscape."""
    seen = set()
    for point in tried:
        seen |= {point} & landscape.times_us.keys()
        if good(landscape, point):
            return len(seen)
    return len(landscape.times_us)


def ours(landscape: Landscape, seed: int, warm: bool = False, estimate: bool = True) -> int:
    """The real search on a replayed device. A warm one starts from the committed results, which lack these shapes."""
    tried: list[Point] = []

    def watch(result: Result, *_: int) -> None:
        tried.append(landscape.point(result.config))
        if good(landscape, tried[-1]):
            raise Found

    provider, problem = ReplayProvider(landscape), landscape.problem
    with (
        tempfile.TemporaryDirectory() as folder,
        TuningContext(provider, landscape.arch, ReplayGpu(landscape, seed)) as context,
    ):
        if warm:
            shutil.copy(HERE.parent / "results.db", folder)
        if not estimate:
            context.family = lambda _: None
        space = provider.space(context.arch, problem.spec, {})
        with contextlib.suppress(Found):
            Search(context, Store(Path(folder, "results.db")), context.study(problem), space, seed).run(
                Budget(len(space)), watch
            )
    return count(landscape, tried)


def at_random(landscape: Landscape, seed: int) -> int:
    return count(landscape, random.Random(seed).sample(list(landscape.times_us), len(landscape.times_us)))


def stock_tpe(landscape: Landscape, seed: int) -> int:
    """At its best: ordered knobs as integers, illegal configs pruned, and noise-free times."""

    def suggestions() -> Iterator[Point]:
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        for _ in range(len(landscape.times_us)):
            trial = study.ask()
            yield (
                point := tuple(
                    values[trial.suggest_int(name, 0, len(values) - 1)]
                    if is_ordered(values)
                    else trial.suggest_categorical(name, values)
                    for name, values in landscape.knobs.items()
                )
            )
            time = landscape.times_us.get(point)
            study.tell(trial, time, None if time else optuna.trial.TrialState.PRUNED)

    return count(landscape, suggestions())


def kernel_tuner(strategy: str, landscape: Landscape, seed: int) -> int:
    """In its simulation mode, told which configs are legal. It sees each value as its place in its knob."""
    import kernel_tuner
    import numpy

    knobs = {name: values for name, values in landscape.knobs.items() if len(values) > 1}
    points = {
        tuple(
            values.index(value) for values, value in zip(landscape.knobs.values(), point, strict=True) if values[1:]
        ): point
        for point, time in landscape.times_us.items()
        if time
    }
    params = {name: list(range(len(values))) for name, values in knobs.items()}
    unused = dict.fromkeys(
        ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time"), 0
    )
    cache = {
        ",".join(map(str, places)): {
            **dict(zip(knobs, places, strict=True)),
            "time": landscape.times_us[point],
            **unused,
        }
        for places, point in points.items()
    }
    about = {"device_name": "replay", "kernel_name": "k", "problem_size": 1, "objective": "time"}

    def legal(config: dict[str, int]) -> bool:
        return tuple(config[name] for name in knobs) in points

    random.seed(seed)
    numpy.random.seed(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        file = Path(folder, "cache.json")
        file.write_text(json.dumps({**about, "tune_params_keys": list(params), "tune_params": params, "cache": cache}))
        results, _ = kernel_tuner.tune_kernel(
            *("k", "__global__ void k() {}", 1, [], params),
            restrictions=legal,
            strategy=strategy,
            strategy_options={"max_fevals": 100},
            cache=str(file),
            simulation_mode=True,
            quiet=True,
        )
    return count(landscape, (points.get(tuple(result[name] for name in knobs), ()) for result in results))


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    landscapes = {path.stem: Landscape.read(path) for path in sorted((HERE / "landscapes").glob("*.json"))}
    methods: dict[str, Callable[[Landscape, int], int]] = {
        "fmhatune, cold": ours,
        "fmhatune, warm": partial(ours, warm=True),
        "fmhatune, cold, with no estimate": partial(ours, estimate=False),
        "random": at_random,
        "Optuna's TPE": stock_tpe,
    }
    if "--kernel-tuner" in sys.argv:
        methods = {f"Kernel Tuner's {strategy}": partial(kernel_tuner, strategy) for strategy in KERNEL_TUNER}
    print("| |", *(f"{name} |" for name in landscapes))
    print(
        "| variants, and those within 1% |",
        *(f"{len(x.times_us)}, {sum(good(x, p) for p in x.times_us)} |" for x in landscapes.values()),
    )
    for name, method in methods.items():
        medians = (statistics.median(method(each, seed) for seed in range(SEEDS)) for each in landscapes.values())
        print(f"| {name} |", *(f"{median:g} |" for median in medians), flush=True)
