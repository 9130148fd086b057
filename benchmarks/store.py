"""With 100,000 results stored: how long `tune best` and `tune report` take, start-up included, and the service."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from sqlalchemy import insert, select

from fmhatune.families import family_of
from fmhatune.records import Resources, Result, Study, config_key
from fmhatune.space import Space
from fmhatune.store import schema
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import Problem

RESULTS = 100_000


def add_one(store: Store) -> None:
    family, problem = family_of("sm90"), Problem.of(64, 4096)
    study = Study(problem, "sm90", "made up", "0", "sustained", None, family.source_hash, "4.9.0")
    store.add(Run.start(study), Result(study, family.default(problem.spec), "ok", "measured", Resources(0, 0), 999.0))


def fill(db: Path, runs: int, problems: int) -> None:
    """With made-up results of real configs."""
    add_one(store := Store(db))
    configs = list(map(config_key, Space.of(family_of("sm90"), Problem.of(64, 4096).spec).sample(997, seed=0)))
    with store.database.transaction(write=True) as connection:
        run, result = (connection.execute(select(table)).mappings().one() for table in (schema.runs, schema.results))
        connection.execute(
            insert(schema.runs), [{**run, "id": str(n), "seq": 4096 + n % problems} for n in range(runs)]
        )
        more = [
            {**result, "id": str(n), "run_id": str(n % runs), "time_us": 1e3 + n, "config": configs[n % 997]}
            for n in range(RESULTS)
        ]
        connection.execute(insert(schema.results), more)


def seconds(*words: object) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "fmhatune", *map(str, words)], check=True, capture_output=True)
    return time.monotonic() - start


def route_ms(db: Path) -> tuple[float, float]:
    """Medians over loopback: just after a write, and with nothing new."""
    command = [sys.executable, "-m", "fmhatune", "serve", "--port", "0", "--db", str(db)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            connection, times = HTTPConnection("127.0.0.1", urlsplit(server.stdout.readline().split()[-1]).port), []
            for number in range(40):
                if number % 2 == 0:
                    add_one(Store(db))
                start = time.monotonic()
                connection.request("GET", "/api/best?hd=64&seq=4096")
                assert json.load(connection.getresponse())["status"] == "ok"
                times.append((time.monotonic() - start) * 1000)
        finally:
            server.terminate()
    return statistics.median(times[0::2]), statistics.median(times[1::2])


if __name__ == "__main__":
    for runs, problems in ((1000, 500), (1000, 1)):
        with tempfile.TemporaryDirectory() as folder:
            fill(db := Path(folder, "results.db"), runs, problems)
            best = min(seconds("best", "--hd", 64, "--seq", 4096, "--db", db) for _ in range(5))
            report = seconds("report", "--db", db, "--out", out := Path(folder, "report.html"))
            print(f"{RESULTS} results of {problems} problem(s)")
            print(f"  tune best: {best:.2f} s (target: 1)")
            print(f"  tune report: {report:.1f} s and {out.stat().st_size / 1e6:.1f} MB (target: 10 and 20)")
            print("  /api/best: {:.0f} ms after a write, {:.0f} ms otherwise (target: 50)".format(*route_ms(db)))
