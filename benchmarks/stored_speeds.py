"""The tables of docs/measurements.md, from one card's stored measurements. It times nothing.

python benchmarks/stored_speeds.py [results.db]
"""

import statistics
import sys
from collections.abc import Iterable

from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import MODELS, SUITES
from fmhatune.records import Result
from fmhatune.store import browse
from fmhatune.store.results import Store
from fmhatune_kernels.problem import HEAD_SIZES, Problem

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


def speeds(store: Store, bests: dict[Problem, Result], named: dict[str, Problem]) -> None:
    row(["Problem", "Ours", "FA4", "cuDNN", "Over the better peer", "95% interval", "Error over FA4's"])
    row(["---"] * 7)
    leads, by_study = [], browse.peers(store)
    for name, best in ((name, bests[problem]) for name, problem in named.items() if problem in bests):
        peers = {peer.name: peer for peer in by_study[best.study]}
        fa4, cudnn = peers["fa4"], peers["cudnn"]
        rival = min((peer for peer in (fa4, cudnn) if peer.speedup), key=lambda peer: peer.speedup)
        rates = (f"{who.tflops:.0f}" if who.tflops else "" for who in (best, fa4, cudnn))
        ratios = f"{rival.speedup:.3f}", "{:.3f} to {:.3f}".format(*rival.interval)
        row([name, *rates, *ratios, f"{best.rel_error / fa4.rel_error:.2f}"])
        leads.append(rival.speedup)
    if leads:
        print(f"geometric mean {statistics.geometric_mean(leads):.4f}, at least {min(leads):.3f}\n")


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
    speeds(stored, winners, {f"hd {p.hd}{', causal' * p.causal}, {p.seq // 1024}k": p for p in SUITES["grid"]})
    speeds(stored, winners, {f"Llama, {p.seq // 1024}k": p for p in SUITES["llama"]})
    speeds(stored, winners, MODELS)
    techniques(stored, winners)
