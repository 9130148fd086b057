"""How long the timing model takes for a variant that is built, with nothing of it cached but the kernel."""

import os
import statistics
import tempfile
import time
from contextlib import closing

from fmhatune.build.provider import open_provider
from fmhatune.emulator import core
from fmhatune.emulator.clock import simulator
from fmhatune.estimate.modelled import explanation_of, time_ours
from fmhatune.records import Variant
from fmhatune_kernels.problem import Problem

PROBLEMS = [
    Problem.of(hd, seq, causal=causal) for hd, causal in ((64, False), (128, True)) for seq in (1024, 4096, 16384)
]


if __name__ == "__main__":
    with closing(open_provider(jobs=1)) as provider:
        folders = {
            (arch, problem): provider.fetch(
                Variant(arch, problem.spec, provider.complete(arch, problem.spec, {}))
            ).folder
            for arch in ("sm90", "sm100")
            for problem in PROBLEMS
        }
    core.library()
    simulator.library()
    seconds = []
    for (arch, problem), folder in folders.items():
        with tempfile.TemporaryDirectory() as os.environ["FMHATUNE_CACHE"]:
            start = time.perf_counter()
            explanation_of(time_ours(folder, problem))
            seconds.append(time.perf_counter() - start)
        print(f"{arch}, {problem}: {seconds[-1]:.2f} s", flush=True)
    print(f"The median is {statistics.median(seconds):.2f} s, and the most {max(seconds):.2f} s (target: 2 s).")
