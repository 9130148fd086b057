"""Makes the modelled part of the shipped results.db again. It needs no GPU, and compiles about 20 kernels.

    python benchmarks/modelled_study.py

That part is a Blackwell study of the README's problem, and what the timing model says of the problem's measured winner.
The study has a label, so that `tune best` still gives a measurement and `make run` starts a search of its own. The old
study is dropped first.
"""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from sqlalchemy import delete, select

from fmhatune.store import schema
from fmhatune.store.results import Store

SHIPPED = Path(__file__).parents[1] / "results.db"
LABEL = "shipped"
PROBLEM = "--hd 64 --seq 4k"
COMMANDS = [
    f"fmha {PROBLEM} --arch sm100 --label {LABEL} --trials 18",
    # A search soon leaves the slower P path, and best against best would then be unfair to it.
    f"fmha {PROBLEM} --arch sm100 --label {LABEL} --trials 6 --set p_path=smem",
    f"explain {PROBLEM} --arch sm90 --store",
]


def drop_the_study(store: Store) -> None:
    run, result = schema.runs.c, schema.results.c
    runs = select(run.id).where(run.label == LABEL, run.gpu.is_(None))
    results = select(result.id).where(result.run_id.in_(runs))
    with store.database.transaction(write=True) as connection:
        connection.execute(delete(schema.explanations).where(schema.explanations.c.id.in_(results)))
        connection.execute(delete(schema.results).where(result.run_id.in_(runs)))
        connection.execute(delete(schema.runs).where(run.id.in_(runs)))


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or a Blackwell card would measure the study.
    drop_the_study(Store(SHIPPED))
    for command in COMMANDS:
        subprocess.run([sys.executable, "-m", "fmhatune", *command.split(), "--db", SHIPPED], check=True)
    with closing(sqlite3.connect(SHIPPED)) as connection:  # So that it is one small file, fit to commit.
        connection.executescript("PRAGMA journal_mode = DELETE; VACUUM")


if __name__ == "__main__":
    main()
