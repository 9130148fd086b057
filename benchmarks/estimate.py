"""How well the estimate ranks measurements that it was not fitted to.

python benchmarks/estimate.py                     on results.db and the landscapes, from the plan and the spills
python benchmarks/estimate.py --fit results.db    prints the constants that best fit its suites at all lengths but 4k
"""

import argparse
import math
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas

from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import SUITES
from fmhatune.devices.replay import Landscape
from fmhatune.estimate.analytic import Constants, seconds
from fmhatune.store.results import Store
from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import FIRST_GENERATOR, Config
from fmhatune_kernels.problem import Problem

LANDSCAPES = sorted(Path(__file__).with_name("landscapes").glob("*.json"))
FITTED = [problem for suite in SUITES.values() for problem in suite if problem.seq != 4096]
GUESS = Constants(4, 2, 1, 50, 30, 0.05, 0.02, 0.1, 0.6, 300, 5000, 1, 30, 800, 1.2)
Measured = tuple[KernelCost, int, float]  # with its spills and its microseconds


def cost_of(arch: str, problem: Problem, config: Config) -> KernelCost:
    kernel = family_of(arch).cost_of(problem.spec, config)
    assert kernel
    return kernel


def errors(problem: Problem, rows: list[Measured], constants: Constants) -> np.ndarray:
    return np.log([seconds(problem, kernel, spills, constants) * 1e6 / us for kernel, spills, us in rows])


def stored(db: Path) -> dict[Problem, list[Measured]]:
    shapes: dict[Problem, list[Measured]] = defaultdict(list)
    for result in Store(db).results({"arch": ["sm90"], "timing": ["sustained"], "family": [None]}):
        if result.score_us and result.generator == FIRST_GENERATOR:
            kernel = cost_of("sm90", result.study.problem, result.config)
            shapes[result.study.problem].append((kernel, result.resources.spill_bytes or 0, result.score_us))
    return shapes


def fit(db: Path) -> Constants:
    """A seeded random descent on the mean absolute error of the logarithm. A shape's own level counts little.

    A constant pays a little for leaving its first guess, so that one which the data does not decide stays sensible.
    """
    shapes = {problem: rows for problem, rows in stored(db).items() if problem in FITTED}

    def loss(constants: Constants) -> float:
        each = [errors(problem, rows, constants) for problem, rows in shapes.items()]
        drift = np.square(np.log(np.divide(constants, GUESS))).mean()
        return float(sum(np.abs(e - 0.9 * np.median(e)).sum() for e in each) / sum(map(len, each)) + 0.005 * drift)

    chance, best = random.Random(0), (loss(GUESS), GUESS)
    for reach in np.geomspace(0.3, 0.03, 8000):
        moved = Constants(*(value * math.exp(chance.gauss(0, reach) * (chance.random() < 0.25)) for value in best[1]))
        best = min(best, (loss(moved), moved))
    return Constants(*(float(f"{value:.3g}") for value in best[1]))


def report(name: str, problem: Problem, rows: list[Measured]) -> None:
    pairs = pandas.DataFrame([(seconds(problem, kernel, spills), us) for kernel, spills, us in rows])
    print(f"{name}: Spearman {pairs.rank().corr().iloc[0, 1]:.3f} over {len(rows)} variants (target: 0.8)")


def judge(path: Path) -> None:
    landscape, rows = Landscape.read(path), []
    problem = landscape.problem
    for point, us in landscape.times_us.items():
        kernel = cost_of(landscape.arch, problem, dict(zip(landscape.knobs, point, strict=True)))
        rows += [(kernel, landscape.spill_bytes[point], us)] if us else []
    report(path.stem, problem, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fit", type=Path, metavar="DB")
    flags = parser.parse_args()
    if flags.fit:
        print(fit(flags.fit))
    else:
        for shape, measured in stored(Path(__file__).parents[1] / "results.db").items():
            if shape not in FITTED:
                report(str(shape), shape, measured)
        for path in LANDSCAPES:
            judge(path)
