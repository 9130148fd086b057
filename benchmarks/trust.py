"""On a GPU, at hd 64 and 4096: what a variant costs, whether searches agree, and how often a comparison errs.

python benchmarks/trust.py kernels.bundle
"""

import itertools
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from fmhatune.measure.contender import DUEL, FINAL, OURS, Contender
from fmhatune.measure.ratio import change, time_ratio
from fmhatune.records import Result
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget, Search
from fmhatune.store.results import Store
from fmhatune_kernels.problem import Problem

PROBLEM = Problem.of(64, 4096)
SEARCHES, TRIALS, COMPARISONS = 5, 30, 20


def contender(context: TuningContext, result: Result) -> Contender:
    return context.prepare(PROBLEM, result.config).result().contender


def search(context: TuningContext, db: Path, seed: int) -> tuple[Result, list[Result], float]:
    """The winner, every trial, and the mean seconds from one trial's end to the next one's."""
    ends: list[float] = []
    space = context.provider.space(context.arch, PROBLEM.spec, {})
    run = Search(context, Store(db), context.study(PROBLEM), space, seed)
    outcome = run.run(Budget(TRIALS), lambda *_: ends.append(time.monotonic()))
    assert outcome.best
    return outcome.best, outcome.trials, statistics.mean(b - a for a, b in itertools.pairwise(ends))


def compare(context: TuningContext, old: Contender, new: Contender, scratch: Path) -> None:
    """As `tune compare` does once it has each bundle's best. Each time both libraries are loaded afresh."""
    assert context.gpu
    ratios = []
    for _ in range(COMPARISONS):
        copies = [shutil.copytree(str(c.folder), tempfile.mkdtemp(dir=scratch), dirs_exist_ok=True) for c in (old, new)]
        before, after = context.gpu.race(
            PROBLEM, [Contender(OURS, Path(copy)) for copy in copies], DUEL[context.timing]
        )
        ratios.append(time_ratio(after, before))
    medians = [ratio.median for ratio in ratios]
    print(f"  time ratios {min(medians):.4f} to {max(medians):.4f}: {dict(Counter(map(change, ratios)))}")


def restart(context: TuningContext, good: Contender) -> float:
    """From losing a worker to the next variant's verdict."""
    assert context.gpu
    assert context.gpu.check(PROBLEM, Contender(OURS, Path("/nonexistent"))).status == "crashed"
    start = time.monotonic()
    assert context.gpu.check(PROBLEM, good).status == "ok"
    return time.monotonic() - start


def main(bundle: Path, scratch: Path) -> None:
    with TuningContext.open(bundle=bundle) as context:
        assert context.gpu, "this needs a GPU"
        print(f"{PROBLEM} on the {context.gpu.card.name}")
        winners, trials, costs = zip(
            *(search(context, scratch / f"{seed}.db", seed) for seed in range(SEARCHES)), strict=True
        )
        print(f"seconds a variant, gate included: {min(costs):.3f} to {max(costs):.3f} (target: 0.25)")
        field = list(dict.fromkeys(contender(context, winner) for winner in winners))
        times = [timing.time_us for timing in context.gpu.race(PROBLEM, field, FINAL[context.timing])]
        print(
            f"{SEARCHES} searches chose {len(field)} config(s), within {max(times) / min(times) - 1:.2%} (target: 1%)"
        )
        print(f"a kernel against itself, {COMPARISONS} times (target: at most 1 alarm)")
        compare(context, field[0], field[0], scratch)
        best = winners[0].score_us or 1
        slower = min((t for t in trials[0] if t.score_us), key=lambda t: abs((t.score_us or 0) / best - 1.03))
        print(f"against the variant nearest 3% slower (target: at least {COMPARISONS - 1} slower)")
        compare(context, field[0], contender(context, slower), scratch)
        print("seconds to replace a worker:", *(f"{restart(context, field[0]):.2f}" for _ in range(3)), "(target: 2)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
