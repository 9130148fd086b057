"""How close an exported table comes to each length's own best, on lengths that were not tuned. It needs a GPU.

python benchmarks/table_lengths.py TABLE.json kernels.bundle [LENGTH ...]     both for the Llama-like prefill
"""

import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from fmhatune.catalog.suites import SUITES
from fmhatune.deploy.table import Table, read_table
from fmhatune.measure.contender import DUEL
from fmhatune.measure.ratio import time_ratio
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget, Search
from fmhatune.store.results import Store
from fmhatune_kernels.problem import Problem

# Eight to a doubling, up to 32k. Each falls at random in its band, since speed depends on the remainder by a tile.
LENGTHS = tuple(round(512 * 2 ** ((band + random.Random(band).random()) / 8)) for band in range(48))
TRIALS, RIVALS, TARGET = 48, 3, 0.03


def loss(context: TuningContext, store: Store, table: Table, problem: Problem) -> float:
    """The table's choice races the best few of a search of this length, on fresh samples."""
    assert context.gpu
    choice = table.choose(problem)
    assert choice
    search = Search(context, store, context.study(problem), context.provider.space(context.arch, problem.spec, {}))
    best = sorted(search.run(Budget(TRIALS), final=False).trials, key=lambda trial: trial.rank)[:RIVALS]
    field = [context.prepare(problem, c).result().contender for c in (choice.config, *(each.config for each in best))]
    ours, *rivals = context.gpu.race(problem, field, DUEL[context.timing])
    return max(1.0, *(time_ratio(ours, rival).median for rival in rivals)) - 1


if __name__ == "__main__":
    exported, llama = read_table(Path(sys.argv[1])), SUITES["llama"][0]
    print(f"{len({str(choice.config) for choice in exported.choices()})} configs (target: at most 4)")
    with TuningContext.open(bundle=sys.argv[2]) as workshop, tempfile.TemporaryDirectory() as folder:
        for length in [*map(int, sys.argv[3:])] or LENGTHS:
            behind = loss(workshop, Store(Path(folder, "db")), exported, replace(llama, seq=length, seq_k=length))
            print(f"length {length}: {behind:.1%} behind its own best (target: {TARGET:.0%})", flush=True)
