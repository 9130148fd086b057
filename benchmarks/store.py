"""Times the commands and the service on 100,000 stored results, and measures the memory of `tune space --json`.

Wall time is what a user waits. CPU time leaves out the waits for a core, so it says more on a busy machine.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from sqlalchemy import insert, select

from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import Space
from fmhatune.records import Resources, Result, Study, config_key
from fmhatune.store import schema
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import Problem

RESULTS = 100_000


def add_one(store: Store) -> None:
    family, problem = family_of("sm90"), Problem.of(64, 4096)
    study = Study(problem, "sm90", "made up", "0", "sustained", None, family.source_hash, "4.9.0")
    store.add(Run.start(study), Result(study, family.default(problem.spec), "ok", "measured", Resources(0, 0), 999.0))


def fill(db: Path, runs: int, problems: int, step: int = 1) -> None:
    """With made-up results of real configs. The problems' lengths are `step` apart."""
    add_one(store := Store(db))
    configs = list(map(config_key, Space.of(family_of("sm90"), Problem.of(64, 4096).spec).sample(997, seed=0)))
    with store.database.transaction(write=True) as connection:
        run, result = (connection.execute(select(table)).mappings().one() for table in (schema.runs, schema.results))
        connection.execute(
            insert(schema.runs), [{**run, "id": str(n), "seq": 4096 + n % problems * step} for n in range(runs)]
        )
        more = [
            {**result, "id": str(n), "run_id": str(n % runs), "time_us": 1e3 + n, "config": configs[n % 997]}
            for n in range(RESULTS)
        ]
        connection.execute(insert(schema.results), more)


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.wall_seconds:.2f} s wall, {self.cpu_seconds:.2f} s CPU"


def cost(*words: object, repeats: int = 1) -> Cost:
    """Of a command, start-up included: the least of each figure over the repeats."""
    command, costs = [sys.executable, "-m", "fmhatune", *map(str, words)], []
    for _ in range(repeats):
        start = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed")
        costs.append(Cost(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return Cost(*map(min, zip(*costs, strict=True)))


def cpu_seconds_of(pid: int) -> float:
    """The time that a running process's threads have spent on a core."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def route_ms(db: Path) -> list[str]:
    """Medians over loopback, with the server's CPU time: just after a write, and with nothing new."""
    command = [sys.executable, "-m", "fmhatune", "serve", "--port", "0", "--db", str(db)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            connection, times = HTTPConnection("127.0.0.1", urlsplit(server.stdout.readline().split()[-1]).port), []
            for number in range(40):
                if number % 2 == 0:
                    add_one(Store(db))
                spent, start = cpu_seconds_of(server.pid), time.monotonic()
                connection.request("GET", "/api/best?hd=64&seq=4096")
                assert json.load(connection.getresponse())["status"] == "ok"
                times.append((time.monotonic() - start, cpu_seconds_of(server.pid) - spent))
        finally:
            server.terminate()
    medians = (map(statistics.median, zip(*some, strict=True)) for some in (times[0::2], times[1::2]))
    return [f"{wall * 1000:.0f} ms wall, {cpu * 1000:.0f} ms CPU" for wall, cpu in medians]


def commands() -> None:
    for problems, step in ((500, 1), (500, 128), (1, 1)):
        with tempfile.TemporaryDirectory() as folder:
            fill(db := Path(folder, "results.db"), 1000, problems, step)
            print(f"{RESULTS} results of {problems} problem(s), with lengths {step} apart")
            print(f"  tune best: {cost('best', '--hd', 64, '--seq', 4096, '--db', db, repeats=3)} (target: 1)")
            print(f"  tune query --limit 1: {cost('query', '--limit', 1, '--db', db, repeats=3)} (target: 1)")
            print(f"  tune export: {cost('export', '--db', db, '--out', Path(folder, 'table.json'))} (target: 5)")
            report = cost("report", "--db", db, "--out", out := Path(folder, "report.html"))
            print(f"  tune report: {report}, {out.stat().st_size / 1e6:.1f} MB (target: 10 and 20)")
            print("  /api/best: {} after a write; {} otherwise (target: 50)".format(*route_ms(db)))


def space_memory() -> None:
    """A child's peak is at least its parent's size at the fork, so this runs before any database is filled."""
    cases = {
        "1 problem": ("64", "1k"),
        "10 problems of 1 kind": ("64", ",".join(f"{n}k" for n in range(1, 11))),
        "4 problems of 4 kinds": ("40,48,56,64", "1k"),
    }
    for name, (hd, seq) in cases.items():
        peak_mb = cost("space", "--arch", "sm100", "--hd", hd, "--seq", seq, "--json").peak_mb
        print(f"tune space --json, {name}: {peak_mb:.0f} MB")


if __name__ == "__main__":
    space_memory()
    commands()
