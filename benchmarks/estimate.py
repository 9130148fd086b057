"""How well the estimate ranks measurements that it was not fitted to.

python benchmarks/estimate.py                 on the recorded landscapes, from the plan and the spills
python benchmarks/estimate.py --counts        with the emulator's counts too, which compiles each variant
python benchmarks/estimate.py --fit results.db    prints the constants that fit a database best
"""

import argparse
import math
import random
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas

from fmhatune.build.supply import open_supply
from fmhatune.devices.emulator_worker import count_work
from fmhatune.devices.replay import Landscape
from fmhatune.estimate import Constants, seconds
from fmhatune.families import family_of
from fmhatune.records import Variant
from fmhatune.store.results import Store
from fmhatune_kernels.anatomy import Anatomy
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

LANDSCAPES = sorted(Path(__file__).with_name("landscapes").glob("*.json"))
Measured = tuple[Anatomy, int, float]  # with its spills and its microseconds


def anatomy(arch: str, problem: Problem, config: Config) -> Anatomy:
    family = family_of(arch)
    assert family.anatomy
    return family.anatomy(family.plan(problem.spec, config))


def errors(problem: Problem, rows: list[Measured], constants: Constants) -> np.ndarray:
    return np.log([seconds(problem, kernel, spills, constants) * 1e6 / us for kernel, spills, us in rows])


def fit(db: Path) -> Constants:
    """A seeded random descent on the mean absolute error of the logarithm. A shape's own level counts little."""
    shapes: dict[Problem, list[Measured]] = defaultdict(list)
    for result in Store(db).results({"arch": ["sm90"]}):
        if result.score_us and not result.stale:
            kernel = anatomy("sm90", result.study.problem, result.config)
            shapes[result.study.problem].append((kernel, result.resources.spill_bytes or 0, result.score_us))

    def loss(constants: Constants) -> float:
        each = [errors(problem, rows, constants) for problem, rows in shapes.items()]
        return float(sum(np.abs(e - 0.8 * np.median(e)).sum() for e in each) / sum(map(len, each)))

    chance, best = random.Random(0), (loss(Constants()), Constants())
    for _ in range(2000):
        moved = Constants(*(value * math.exp(chance.gauss(0, 0.15) * (chance.random() < 0.3)) for value in best[1]))
        best = min(best, (loss(moved), moved))
    print(f"mean error {best[0]:.3f} over {sum(map(len, shapes.values()))} results")
    return Constants(*(float(f"{value:.3g}") for value in best[1]))


def judge(path: Path, counts: bool) -> None:
    landscape, rows = Landscape.read(path), []
    problem = landscape.problem
    with closing(open_supply()) as supply:
        for point, us in landscape.times_us.items():
            config = dict(zip(landscape.knobs, point, strict=True))
            kernel = anatomy(landscape.arch, problem, config)
            if counts:
                folder = supply.fetch(Variant(landscape.arch, problem.spec, config)).folder
                kernel = kernel._replace(work=count_work(folder, problem.spec, kernel))
            rows += [(seconds(problem, kernel, landscape.spill_bytes[point]), us)] if us else []
    spearman = pandas.DataFrame(rows).rank().corr().iloc[0, 1]
    print(f"{path.stem}: Spearman {spearman:.3f} over {len(rows)} variants (target: 0.8)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fit", type=Path, metavar="DB")
    parser.add_argument("--counts", action="store_true")
    flags = parser.parse_args()
    if flags.fit:
        print(fit(flags.fit))
    for path in () if flags.fit else LANDSCAPES:
        judge(path, flags.counts)
