"""Our kernels beside FlashAttention-4, with its defaults and with its own options tuned. It needs a GPU and the DSL.

    python benchmarks/fa4_tuned.py --prepare     # optional: compiles everything, and leaves the GPU alone
    python benchmarks/fa4_tuned.py --seconds 60  # for each head size's search of the package's options

Ours are the configs that a call takes with no tuning. One race has them, the package's default and its best.
"""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fmhatune.build.provider import open_provider
from fmhatune.cli.options import knob_flags
from fmhatune.peers.own import own_peers
from fmhatune.runtime.sources import Shipped
from fmhatune.search import final
from fmhatune.search.bench import bench
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget, Search
from fmhatune.store.results import Store
from fmhatune_kernels.problem import Problem

EXAMPLE = Path(__file__).parents[1] / "examples" / "fa4_options.py"
PROBLEMS = [Problem.of(hd, 4096) for hd in (64, 128)]


def our_config(context, problem):
    card = context.gpu.card
    return Shipped().variant(context.arch, card.name, problem, card.sm_count).config


def prepare(ours, theirs, narrowing):
    spaces = {problem: theirs.provider.space(theirs.arch, problem.spec, narrowing) for problem in PROBLEMS}
    builds = [ours.prepare(problem, our_config(ours, problem)) for problem in PROBLEMS]
    builds += [theirs.prepare(p, space.config(point)) for p, space in spaces.items() for point in space.points]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda p: ours.provider.fetch_fa4(ours.arch, p, ours.gpu.card.sm_count), PROBLEMS))
    print(f"prepared {len([build.result() for build in builds])} variants")


def compare(ours, theirs, store, problem, narrowing, seconds):
    space = theirs.provider.space(theirs.arch, problem.spec, narrowing)
    outcome = Search(theirs, store, theirs.study(problem), space).run(Budget(len(space), seconds), final=False)
    print(f"{problem}: tried {len(outcome.trials)} of {len(space)}: {dict(Counter(t.status for t in outcome.trials))}")
    for trial in sorted(outcome.trials, key=lambda trial: trial.rank):
        print("   ", *trial.config.values(), f"{trial.score_us:.1f} us" if trial.score_us else trial.detail)
    cell = bench(ours, problem, our_config(ours, problem))
    print(f"  ours: {cell.result.tflops or 0:.0f} TFLOP/s, {cell.result.status}")
    for peer in cell.peers:
        speed = peer.speedup and "{:.0f} TFLOP/s, ours is {:.3f}x ({:.3f} to {:.3f})".format(
            peer.tflops, peer.speedup, *peer.interval
        )
        print(f"  {peer.name}: {speed or peer.status}; {peer.detail or 'its defaults'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--set", action="append", metavar="KNOB=V[,V]", help="narrow one of the package's options")
    flags = parser.parse_args()
    narrowing, final.PEERS = knob_flags(flags.set, None)[0], ("fa4",)
    with tempfile.TemporaryDirectory() as folder, TuningContext.open(patience_seconds=30) as ours:
        launchers, db = open_provider(family=EXAMPLE, launchers=True), Path(folder, "results.db")
        with TuningContext(launchers, ours.arch, ours.gpu) as theirs:
            ours.add_peers(own_peers([str(EXAMPLE)], db))
            if flags.prepare:
                return prepare(ours, theirs, narrowing)
            print(f"{ours.gpu.card.name}, driver {ours.gpu.card.driver}")
            for problem in PROBLEMS:
                compare(ours, theirs, Store(db), problem, narrowing, flags.seconds)
    return None


if __name__ == "__main__":
    main()
