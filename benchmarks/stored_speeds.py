"""The tables of docs/measurements.md, from stored finals of the grid, llama and models suites. It times nothing.

python benchmarks/stored_speeds.py [results.db]
"""

import statistics
import sys
from collections.abc import Iterable
from itertools import groupby

from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import MODELS, SUITES
from fmhatune.measure.ratio import time_ratio
from fmhatune.records import Result
from fmhatune.runtime.sources import Shipped
from fmhatune.store import browse
from fmhatune.store.results import Store
from fmhatune_kernels.problem import HEAD_SIZES, Problem
from fmhatune_kernels.sm90.cost import CHIP

CHANGES = [
    ("rescale", "lazy"),
    ("rescale", "always"),
    ("schedule", "grid"),
    ("overlap", False),
    ("thread_layout", "3wg"),
    ("thread_layout", "2wg"),
    ("kv_stages", 2),
    ("kv_stages", 3),
    ("p_path", "smem"),
    ("o_path", "rmem"),
    ("ctas", 2),
]


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def head_and_mask(problem: Problem) -> str:
    return f"hd {problem.hd}" + ", causal" * problem.causal


def speeds(store: Store, named: dict[str, Result]) -> None:
    """Each finalist beside FA4 and cuDNN, in the race that it ran with them."""
    row(["Problem", "Ours", "FA4", "cuDNN", "Over the better peer", "95% interval", "Error over FA4's"])
    row(["---"] * 7)
    leads, by_study = [], browse.peers(store)
    for name, result in named.items():
        peers, (own, beside) = {peer.name: peer for peer in by_study[result.study]}, store.last_race(result)
        rates = (f"{who.tflops:.0f}" if who.tflops else "" for who in (result, peers["fa4"], peers["cudnn"]))
        rivals = (timing for peer, timing in beside.items() if peer.split()[0] in ("fa4", "cudnn"))
        lead, low, high = min(time_ratio(timing, own) for timing in rivals)
        error = result.rel_error / peers["fa4"].rel_error
        row([name, *rates, f"{lead:.3f}", f"{low:.3f} to {high:.3f}", f"{error:.2f}"])
        leads.append(lead)
    print(f"geometric mean {statistics.geometric_mean(leads):.4f}, at least {min(leads):.3f}\n")


def utilization(store: Store, bests: dict[Problem, Result]) -> None:
    """The grid's speeds as shares of the tensor cores' peak, at the clock that each kernel ran at."""
    row(["Of the peak", "1k", "4k", "16k"])
    row(["---"] * 4)
    peak = CHIP.sms * CHIP.mma_flops  # in a cycle
    for name, problems in groupby(SUITES["grid"], head_and_mask):
        clocks = [(bests[each], statistics.median(store.last_race(bests[each])[0].sm_clock_mhz)) for each in problems]
        row([name, *(f"{best.tflops * 1e6 / (mhz * peak):.0%} at {mhz:,.0f} MHz" for best, mhz in clocks)])
    print()


def shipped_finalist(store: Store, best: Result) -> Result:
    """The finalist whose config a call with no tuning takes."""
    study = best.study
    config = Shipped().variant(study.arch, study.gpu, study.problem, None).config
    finalists = [result for result in store.history(study) if result.finalist and result.config == config]
    return finalists[0] if finalists else sys.exit(f"the config that {study.problem} takes was not in its final")


def techniques(store: Store, bests: dict[Problem, Result]) -> None:
    """The default's speed with one knob changed, over its own."""
    row(["Changed to", *(f"hd {hd}" for hd in HEAD_SIZES)])
    row(["---"] * (1 + len(HEAD_SIZES)))
    for knob, value in CHANGES:
        cells = []
        for hd in HEAD_SIZES:
            study = bests[Problem.of(hd, 4096)].study
            default, trials = family_of(study.arch).default(study.problem.spec), store.history(study)
            usual, changed = (
                next((trial.score_us for trial in trials if trial.config == config), None)
                for config in (default, {**default, knob: value})
            )
            cells.append(f"{usual / changed:.2f}" if usual and changed and default[knob] != value else "")
        row([f"`{knob}={str(value).lower()}`", *cells])


if __name__ == "__main__":
    stored = Store(sys.argv[1] if sys.argv[1:] else "results.db")
    winners = {best.study.problem: best for best in stored.bests({"arch": ["sm90"], "timing": ["sustained"]})}
    speeds(stored, {f"{head_and_mask(p)}, {p.seq // 1024}k": winners[p] for p in SUITES["grid"]})
    speeds(stored, {f"Llama, {p.seq // 1024}k": winners[p] for p in SUITES["llama"]})
    speeds(stored, {name: shipped_finalist(stored, winners[problem]) for name, problem in MODELS.items()})
    utilization(stored, winners)
    techniques(stored, winners)
