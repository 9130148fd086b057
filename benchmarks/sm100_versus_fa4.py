"""Compares the Blackwell defaults with FlashAttention-4 on the timing model. Every figure is modelled.

    python benchmarks/sm100_versus_fa4.py [--arch sm103] [--doubts] [--paths] [--jobs N]
    python benchmarks/sm100_versus_fa4.py --decode [--arch sm103] [--jobs N]
    python benchmarks/sm100_versus_fa4.py --backward [--arch sm103] [--doubts] [--jobs N]

`--doubts` also moves each uncertain constant of the model by 30% either way, and gives the least ratio. `--paths` also
times the best config with P in shared memory. `--decode` compares the twelve one-token steps of the serving suite
instead: our untuned choice, and whatever the package launches when it may pack heads and split keys as it likes.
`--backward` compares the backward passes of the training suite, each with its small kernels.

It needs no GPU, and exits 1 if a target is missed or a default spills.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fmhatune.build.compiler import Compiler
from fmhatune.catalog.suites import SUITES
from fmhatune.emulator import clock
from fmhatune.estimate.explanation import Explanation
from fmhatune.estimate.modelled import explanation_of, time_fa4, time_ours
from fmhatune.operations import bytes_of
from fmhatune.records import Variant
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import HEAD_SIZES, Problem

TARGETS = {64: 1.10, 128: 1.0, 256: 1.0}
TARGET_IN_DOUBT = 0.97
BACKWARD_TARGET = 0.95  # also in doubt
DECODE_STEPS = [problem for problem in SUITES["serving"] if problem.seq == 1 and not problem.kv_dtype]
DECODE_TARGET = 1.0  # For the geometric mean.
# The latencies and bandwidths that nobody has published for a B200, or that rest on a single source.
UNCERTAIN = (
    "mma_queue",
    "mma_latency",
    "pair_latency",
    "tmem_load_latency",
    "tmem_store_latency",
    "special_latency",
    "arrive_latency",
    "poll_latency",
    "remote_signal",
    "line_fetch",
    "tma_latency",
    "l2_latency",
    "dram_latency",
    "load_bytes",
    "store_bytes",
    "l2_load_bytes",
    "cta_turnover",
)
# By head size, how the best config found with P in shared memory differs from the default.
IN_SHARED_MEMORY: dict[int, Config] = {
    64: {"ctas": 2, "softmax_registers": 208},
    128: {"ctas": 2},
    256: {"p_buffers": 1, "p_parts": 2, "o_path": "rmem", "poly_percent": 12},
}


def modelled(folder: Path, problem: Problem, machine: clock.Machine) -> Explanation:
    time = time_fa4 if (folder / "call.json").exists() else time_ours
    return explanation_of(time(folder, problem, machine))


def doubted(machine: clock.Machine) -> dict[str, clock.Machine]:
    def moved(name: str, factor: float) -> clock.Machine:
        value = getattr(machine, name)
        return replace(machine, **{name: round(value * factor) if isinstance(value, int) else value * factor})

    return {f"{name} x {factor}": moved(name, factor) for name in UNCERTAIN for factor in (0.7, 1.3)}


def describe(name: str, timing: Explanation) -> str:
    busy = ", ".join(f"{unit} {timing.busy[unit]:.0%}" for unit in ("tensor", "exp", "smem"))
    return f"  {name}: {timing.modelled_us:.1f} us, {timing.cycles_per_step:.0f} cycles a step, {timing.limit}; {busy}"


def fa4_folder(compiler: Compiler, arch: str, problem: Problem) -> Path:
    if (folder := compiler.fetch_fa4(arch, problem)) is None:
        raise SystemExit("this needs the peer: pip install 'fmhatune[fa4]'")
    return folder


def compare_decode(compiler: Compiler, pool: ProcessPoolExecutor, problem: Problem, arch: str) -> float:
    """Our speed over FlashAttention-4's. One query sees every key, so the package gets no mask, which suits it best."""
    machine, unmasked = clock.machine_for(arch), replace(problem, causal=False)
    ours = compiler.fetch(Variant(arch, problem.spec, compiler.complete_for(arch, problem, {})))
    jobs = [
        pool.submit(modelled, ours.folder, problem, machine),
        pool.submit(modelled, fa4_folder(compiler, arch, unmasked), unmasked, machine),
    ]
    own, theirs = (job.result() for job in jobs)
    at_bandwidth = bytes_of(problem) / machine.dram_bytes_per_second * 1e6
    times = f"ours {own.modelled_us:.1f} us ({own.limit}), FA4 {theirs.modelled_us:.1f} us ({theirs.limit})"
    print(
        f"{problem}: {theirs.cycles / own.cycles:.3f} times FA4\n  {times}; DRAM alone {at_bandwidth:.1f} us",
        flush=True,
    )
    return theirs.cycles / own.cycles


def compare(compiler: Compiler, pool: ProcessPoolExecutor, problem: Problem, options: argparse.Namespace) -> bool:
    machine, default = clock.machine_for(options.arch), compiler.complete_for(options.arch, problem, {})
    ours, fa4 = (
        compiler.fetch(Variant(options.arch, problem.spec, default)),
        fa4_folder(compiler, options.arch, problem),
    )
    machines = {"": machine, **(doubted(machine) if options.doubts else {})}
    jobs = {
        name: [pool.submit(modelled, folder, problem, each) for folder in (ours.folder, fa4)]
        for name, each in machines.items()
    }
    timings = {name: [job.result() for job in pair] for name, pair in jobs.items()}
    ratios = {name: theirs.cycles / own.cycles for name, (own, theirs) in timings.items()}
    worst, spilled = min(ratios, key=ratios.__getitem__), ours.resources.spill_bytes
    lines = [f"{problem}: {ratios['']:.3f} times FA4, with {spilled} bytes spilled"]
    lines += map(describe, ("ours", "FA4"), timings[""])
    if options.doubts:
        lines.append(f"  at least {ratios[worst]:.3f} times FA4 ({worst or 'with no constant moved'})")
    if options.paths:
        config = {**default, "p_path": "smem", "mma_order": "awaited", **IN_SHARED_MEMORY[problem.hd]}
        other = compiler.fetch(Variant(options.arch, problem.spec, config))
        lines.append(describe("P in shared memory", pool.submit(modelled, other.folder, problem, machine).result()))
    print(*lines, sep="\n", flush=True)
    if problem.backward:
        return ratios[worst] >= BACKWARD_TARGET and not spilled
    return ratios[""] >= TARGETS[problem.hd] and ratios[worst] >= TARGET_IN_DOUBT and not spilled


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", choices=("sm100", "sm103"), default="sm100")
    parser.add_argument("--doubts", action="store_true")
    kinds = parser.add_mutually_exclusive_group()
    for flag in ("--paths", "--decode", "--backward"):
        kinds.add_argument(flag, action="store_true")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    problems = [Problem.of(hd, 4096, causal=causal) for hd, causal in itertools.product(HEAD_SIZES, (False, True))]
    if options.backward:
        problems = [problem for problem in SUITES["training"] if problem.backward]
    with (
        closing(Compiler(options.jobs)) as compiler,
        ProcessPoolExecutor(compiler.jobs, multiprocessing.get_context("spawn")) as pool,
        ThreadPoolExecutor(compiler.jobs) as threads,
    ):
        if options.decode:
            ratios = list(threads.map(lambda step: compare_decode(compiler, pool, step, options.arch), DECODE_STEPS))
            mean = statistics.geometric_mean(ratios)
            print(f"Modelled, not measured: {mean:.3f} times FA4 in geometric mean, and at least {min(ratios):.3f}.")
            return int(mean < DECODE_TARGET)
        met = list(threads.map(lambda problem: compare(compiler, pool, problem, options), problems))
    print(f"Modelled, not measured: {sum(met)} of {len(met)} problems meet their targets.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
