"""How good Hopper's untuned config is, beside the default. It needs no GPU.

python benchmarks/untuned.py               by the short trials in results.db
python benchmarks/untuned.py --modelled    by the timing model, on the `models` suite
"""

import argparse
import statistics
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from fmhatune.build.compiler import Compiler
from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import SUITES
from fmhatune.estimate.modelled import time_ours
from fmhatune.estimate.untuned import untuned_config
from fmhatune.records import Variant, config_key
from fmhatune.runtime.sources import Shipped
from fmhatune.store.results import Store
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

HERE, FAMILY = Path(__file__).parent, family_of("sm90")


def recorded() -> dict[Problem, dict[str, float]]:
    """Each shape's microseconds in short trials, by config, where its search tried both configs to be compared."""
    shapes: dict[Problem, dict[str, float]] = defaultdict(dict)
    for result in Store(HERE.parent / "results.db").results({"arch": ["sm90"], "timing": ["sustained"]}):
        if result.score_us and result.generator == FAMILY.name:
            shapes[result.study.problem][config_key(result.config)] = result.score_us
    return {
        problem: times
        for problem, times in shapes.items()
        if {config_key(FAMILY.default(problem.spec)), config_key(untuned_config([FAMILY], problem))} <= times.keys()
    }


def by_recorded_timings() -> None:
    losses: dict[str, list[float]] = defaultdict(list)
    for problem, times in recorded().items():
        configs = {"default": FAMILY.default(problem.spec), "untuned": untuned_config([FAMILY], problem)}
        for name, config in configs.items():
            losses[name].append(times[config_key(config)] / min(times.values()))
        print(f"{problem}: " + ", ".join(f"{name} {each[-1]:.3f}" for name, each in losses.items()))
    for name, each in losses.items():
        mean, close = statistics.geometric_mean(each), sum(loss <= 1.01 for loss in each)
        print(f"{name}: {mean:.3f} times the best's time, at worst {max(each):.3f}; {close} of {len(each)} within 1%")


def by_the_timing_model() -> None:
    with closing(Compiler()) as compiler:

        def modelled(problem: Problem, config: Config) -> tuple[float, int | None]:
            artifact = compiler.fetch(Variant("sm90", problem.spec, config))
            return sum(
                each.microseconds for each in time_ours(artifact.folder, problem)
            ), artifact.resources.spill_bytes

        gains = []
        for problem in SUITES["models"]:
            chosen = Shipped().variant("sm90", None, problem, None).config
            (default_us, _), (us, spills) = modelled(problem, FAMILY.default(problem.spec)), modelled(problem, chosen)
            gains.append(default_us / us)
            tile = f"{chosen['tile_m']} x {chosen['tile_n']}"
            print(
                f"{problem}: {tile}, {us:.1f} us, {gains[-1]:.3f} times the default, {spills} bytes spilled", flush=True
            )
    print(
        f"modelled: {statistics.geometric_mean(gains):.3f} times the default, from {min(gains):.3f} to {max(gains):.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--modelled", action="store_true")
    (by_the_timing_model if parser.parse_args().modelled else by_recorded_timings)()
