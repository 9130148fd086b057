"""How long `tune best` takes, start-up included, with 100,000 results stored."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sqlalchemy import insert, select

from fmhatune.families import family_of
from fmhatune.records import Resources, Result, Study
from fmhatune.store import schema
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import Problem

RESULTS = 100_000


def fill(db: Path, runs: int, problems: int) -> None:
    """With made-up results."""
    family, problem, store = family_of("sm90"), Problem.of(64, 4096), Store(db)
    study = Study(problem, "sm90", "made up", "0", "sustained", None, family.source_hash, "4.9.0")
    store.add(Run.start(study), Result(study, family.default(problem.spec), "ok", "measured", Resources(0, 0), 999.0))
    with store.database.transaction(write=True) as connection:
        run, result = (connection.execute(select(table)).mappings().one() for table in (schema.runs, schema.results))
        connection.execute(
            insert(schema.runs), [{**run, "id": str(n), "seq": 4096 + n % problems} for n in range(runs)]
        )
        more = [{**result, "id": str(n), "run_id": str(n % runs), "time_us": 1e3 + n} for n in range(RESULTS)]
        connection.execute(insert(schema.results), more)


def seconds(db: Path) -> float:
    start = time.monotonic()
    command = [sys.executable, "-m", "fmhatune", "best", "--hd", "64", "--seq", "4096", "--db", str(db)]
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - start


if __name__ == "__main__":
    for runs, problems in ((1000, 500), (1000, 1)):
        with tempfile.TemporaryDirectory() as folder:
            fill(db := Path(folder, "results.db"), runs, problems)
            print(f"{RESULTS} results of {problems} problem(s): {min(seconds(db) for _ in range(5)):.2f} s (target: 1)")
