"""Times the emulator on flash-attn-4's Blackwell kernel: one head of 640 x 640 at hd 64, then ten times the work.

    python benchmarks/emulator_speed.py

Times are one core's, with every check on, as the median over six seeds. Exits 1 if the small problem takes over 3 s,
the process over 1 GB, or an instruction of a larger problem over 1.5 times what one of the small problem takes.
"""

import resource
import statistics
import sys
import time

import torch
from emulator_subjects import Inputs, Subject, fa4

from fmhatune import emulator
from fmhatune.emulator.core import library
from fmhatune.peers.fa4_build import Fa4Spec

MOST_SECONDS, MOST_BYTES, MOST_GROWTH, TOLERANCE = 3.0, 1e9, 1.5, 0.005
PROBLEMS = (Inputs(1, 640, 640), Inputs(10, 640, 640), Inputs(1, 640, 6400))


def measure(inputs: Inputs, subject: Subject) -> tuple[float, float]:
    """The slowest run's seconds, and the median seconds for an instruction."""
    times, instructions = [], []
    for seed in range(6):
        subject.clear()
        start = time.process_time()
        outcome = emulator.run(subject.launch, seed)
        times.append(time.process_time() - start)
        instructions.append(outcome.counts.totals()["instructions"])
        if outcome.findings or not subject.error() < TOLERANCE:
            sys.exit(f"{inputs} came out wrong: error {subject.error():.2g}, {outcome.findings}")
    seconds, work = statistics.median(times), statistics.median(instructions)
    shape = f"{inputs.heads} x {inputs.seq} x {inputs.seq_k}"
    print(f"{shape}: {seconds:.3f} s (slowest {max(times):.3f}), {work:,.0f} warp instructions")
    return max(times), seconds / work


def main() -> int:
    torch.set_num_threads(1)
    library()
    subjects = fa4(Fa4Spec("sm100", 64, 640, 640), PROBLEMS)
    (slowest, base), *larger = map(measure, PROBLEMS, subjects)
    growth = max(each for _, each in larger) / base
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"an instruction of a larger problem costs at most {growth:.2f} times as much")
    print(f"peak memory, with Python and torch: {peak / 1e6:.0f} MB")
    return 0 if slowest <= MOST_SECONDS and peak < MOST_BYTES and growth <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
