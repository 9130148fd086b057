"""A simulation: 50 shapes on replayed devices that take their recorded time, with the real coordinator and database.

python benchmarks/scaling.py [DEVICES...]     by default 1 and 8
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from fmhatune.devices.pool import Pool
from fmhatune.devices.replay import Landscape, ReplayGpu, ReplayProvider
from fmhatune.search.campaign import Campaign
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget
from fmhatune.store.results import Store

SHAPES, TRIALS = 50, 25
LANDSCAPE = Landscape.read(Path(__file__).with_name("landscapes") / "encoder.json")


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
