"""A simulation: 50 shapes on replayed devices that take their recorded time, with the real coordinator and database.

python benchmarks/scaling.py [DEVICES...]     by default 1 and 8
"""

import itertools
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from sqlalchemy import select

from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import knobs_of
from fmhatune.devices.pool import Pool
from fmhatune.devices.replay import Landscape, ReplayGpu, ReplayProvider
from fmhatune.search.campaign import Campaign
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget
from fmhatune.store import schema
from fmhatune.store.browse import own_timings
from fmhatune.store.results import Store, about
from fmhatune_kernels.problem import Problem

SHAPES, TRIALS = 50, 25


def recorded(store: Store, problem: Problem) -> Landscape:
    """The committed search of a problem, with the time from one of its trials to the next."""
    study = store.bests({**about([problem]), "arch": ["sm90"]})[-1].study
    trials = store.history(study)
    stamps = store.rows(select(schema.results.c.created_at).where(schema.results.c.id.in_([t.id for t in trials])))
    ends = sorted(datetime.fromisoformat(row["created_at"]).timestamp() for row in stamps)
    knobs = knobs_of(family_of(study.arch))
    points = {tuple(trial.config[name] for name in knobs): trial for trial in trials}
    times = {point: trial.score_us for point, trial in points.items()}
    spills = {point: trial.resources.spill_bytes or 0 for point, trial in points.items()}
    timings = own_timings(store, [trial.id for trial in trials]).values()
    noise = [sample / timing.time_us for timing in timings for sample in timing.samples_us]
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
    return Landscape(problem, study.arch, study.gpu or "", study.source_hash, knobs, times, spills, noise, seconds)


LANDSCAPE = recorded(Store(Path(__file__).parents[1] / "results.db"), Problem.of(64, 4096))


def run(devices: int) -> tuple[float, float]:
    """The seconds that pass, and those that the coordinator works."""
    problems = [replace(LANDSCAPE.problem, seq=1000 + 100 * n, seq_k=1000 + 100 * n) for n in range(SHAPES)]
    pool = Pool([ReplayGpu(LANDSCAPE, seed, real_time=True) for seed in range(devices)])
    with (
        tempfile.TemporaryDirectory() as folder,
        TuningContext(ReplayProvider(LANDSCAPE), LANDSCAPE.arch, pool) as context,
    ):
        start, busy = time.monotonic(), time.process_time()
        outcomes = Campaign(Store(Path(folder, "results.db")), problems, Budget(TRIALS)).run([context])
        assert sum(len(outcome.trials) for outcome in outcomes) == SHAPES * TRIALS
        return time.monotonic() - start, time.process_time() - busy


if __name__ == "__main__":
    print(f"a trial took {LANDSCAPE.trial_seconds:.2f} s on the {LANDSCAPE.gpu}")
    first = None
    for count in map(int, sys.argv[1:] or (1, 8)):
        seconds, busy = run(count)
        first = first or seconds
        cost = f"the coordinator works {busy / SHAPES / TRIALS * 1000:.0f} ms a trial"
        print(
            f"{count} device(s): {seconds:.1f} s, {first / seconds:.2f} times as fast as the first; {cost}", flush=True
        )
