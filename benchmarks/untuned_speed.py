"""What a call with no tuning gets, beside the peers, in long turns. It needs a GPU and the DSL.

python benchmarks/untuned_speed.py [--suite NAME]  the `models` suite, or another
python benchmarks/untuned_speed.py --drawn SEED    16 shapes drawn at random: choose the seed after the tables are made
"""

import argparse
import math
import random
import statistics
from collections.abc import Sequence

from fmhatune.catalog.suites import SUITES
from fmhatune.runtime.sources import Shipped
from fmhatune.search.bench import bench
from fmhatune.search.context import TuningContext
from fmhatune_kernels.problem import Problem

DRAWN_SHAPES = 16


def random_problem(chance: random.Random) -> Problem:
    """An attention layer like a model's, over 2k to 32k tokens. Half are causal, and some of those have a window."""
    hd, causal = chance.choice((40, 64, 64, 72, 80, 96, 128, 128, 256)), chance.random() < 0.5
    seq = round(math.exp(chance.uniform(math.log(190), math.log(16384))))
    batch, heads = max(1, chance.choice((4096, 16384, 32768)) // seq), chance.choice((8, 16, 24, 32))
    kv_heads = heads // chance.choice((1, 4, 8)) if causal else heads
    window = (seq // chance.choice((4, 16)), 0) if causal and seq >= 2048 and chance.random() < 0.5 else None
    dtype = chance.choice(("bf16", "fp16"))
    return Problem.of(hd, seq, batch=batch, heads=heads, kv_heads=kv_heads, dtype=dtype, causal=causal, window=window)


def race(problems: Sequence[Problem]) -> None:
    leads = []
    with TuningContext.open() as context:
        if not context.gpu:
            raise SystemExit("timing needs a GPU: see `tune doctor`")
        card = context.gpu.card
        print(f"TFLOP/s on the {card.name}")
        for problem in problems:
            cell = bench(context, problem, Shipped().variant(context.arch, card.name, problem, card.sm_count).config)
            if (rival := cell.better_peer) and rival.speedup:
                leads.append(rival.speedup)
                print(f"{problem}: {cell.result.tflops:.0f}, {rival.speedup:.3f} times {rival.name}", flush=True)
            else:
                print(f"{problem}: ours is {cell.result.status}, and no peer was timed beside it", flush=True)
    if leads:
        mean = statistics.geometric_mean(leads)
        print(f"over the better peer in {len(leads)} of {len(problems)} shapes: {mean:.3f}, at least {min(leads):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--suite", choices=SUITES, default="models")
    shapes.add_argument("--drawn", type=int, metavar="SEED")
    options = parser.parse_args()
    chance = random.Random(options.drawn)
    race(SUITES[options.suite] if options.drawn is None else [random_problem(chance) for _ in range(DRAWN_SHAPES)])
