import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from fmhatune.devices.lock import exclusive
from fmhatune.errors import UsageError
from fmhatune.records import config_key
from fmhatune.store.database import Database
from fmhatune.store.results import Store
from support.processes import environment, started_with
from support.stored import add

KILLS = int(os.environ.get("KILLS", 3))
NARROW = "--set tile_m=192 --set thread_layout=3wg --set ctas=1 --set q_path=smem --set o_path=smem"
COMMAND = [sys.executable, "-m", "support.killable", *f"fmha --hd 64 --seq 4k {NARROW}".split()]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.dsl
def test_kills_lose_no_finished_result_and_repeat_none(tmp_path):
    """KILLS=50 in the environment gives the long run."""
    chance, env, reported, trials = random.Random(0), environment(tmp_path / "cache"), [], 8 * KILLS
    for _ in range(KILLS):
        with subprocess.Popen([*COMMAND, f"--trials={trials}"], stderr=subprocess.PIPE, text=True, env=env) as process:
            lines = [process.stderr.readline() for _ in range(chance.choice([1, 2, 2, 3]))]
            time.sleep(chance.uniform(0, 0.1))
            process.kill()
            reported += [line for line in (*lines, *process.stderr) if line.startswith("[") and line.endswith("\n")]
        until(lambda: not started_with(env))
    before = Store("results.db").results()
    subprocess.run([*COMMAND, f"--trials={trials}"], check=True, env=env, capture_output=True)
    after = Store("results.db").results()
    assert reported
    assert {line.split()[0] for line in reported} <= {f"[{n + 1}/{trials}]" for n in range(len(before))}
    assert len({line.split()[0] for line in reported}) == len(reported)
    assert [result.id for result in after[: len(before)]] == [result.id for result in before]
    assert len(after) == len({config_key(result.config) for result in after}) == trials
    assert {result.status for result in after} == {"ok"}
    with closing(sqlite3.connect("results.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)


@pytest.mark.dsl
def test_an_interrupt_exits_130_and_leaves_no_process(tmp_path, request):
    env = {**environment(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "fmhatune", *f"fmha --hd 64 --seq 4k --arch sm90 {NARROW}".split()]
    # A shell's background job ignores SIGINT, and so would its children.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        until(lambda: list(tmp_path.glob("cache/kernels/.part*")))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert started_with(env) == []
    assert list(tmp_path.glob("cache/kernels/.part*")) == []


def test_a_compiler_abort_on_one_variant_of_sixty_leaves_sixty_outcomes(tune, script):
    script({112: {"build": "abort"}})
    trials = tune(f"fmha --hd 64 --seq 4k {NARROW} --set tile_n=112,128 --trials 60 --json").json["trials"]
    assert len(trials) == 60
    assert {(trial["config"]["tile_n"], trial["status"]) for trial in trials} == {(112, "build_failed"), (128, "ok")}


def test_a_full_disk_is_not_held_against_a_variant(tune, script, monkeypatch):
    script({128: {"build": "abort"}})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    done = tune("fmha --hd 64 --seq 4k --config {}")
    assert done.status == 2
    assert "is full" in done.err
    assert Store("results.db").results() == []


def test_a_database_that_cannot_grow_stays_whole(monkeypatch):
    first, connect = add(), Database._connect

    def cramped(self, write):
        connection = connect(self, write)
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    monkeypatch.setattr(Database, "_connect", cramped)
    with pytest.raises(UsageError, match="disk is full"):
        add(detail="x" * 100_000)
    assert Store("results.db").results() == [first]


def test_a_gpu_takes_one_job_at_a_time(tmp_path):
    inside, most = [], []

    def job():
        with exclusive(f"GPU-{tmp_path.name}"):
            inside.append(1)
            time.sleep(0.02)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=job) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 4


def test_another_program_on_the_card_is_recorded(tune, script, monkeypatch):
    monkeypatch.setenv("OTHER_PROCESSES", "1")
    assert "1 other process(es) had the GPU open" in tune("fmha --hd 64 --seq 4k --config {}").out
    with closing(sqlite3.connect("results.db")) as db:
        assert db.execute("SELECT DISTINCT other_processes FROM timings").fetchall() == [(1,)]


@pytest.mark.dsl
def test_the_compilers_workers_inherit_no_started_driver(compiler):
    """Importing tvm_ffi starts it. Where there is one, kernels of several CTAs on an SM then crash the compiler."""
    modules = compiler._fork_server("sm_90a").run("builtins:eval", "list(__import__('sys').modules)", timeout=60)
    assert "torch" in modules
    assert "tvm_ffi" not in modules
