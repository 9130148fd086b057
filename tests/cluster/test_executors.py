"""One suite for both executors: the cards of this host, and a Ray cluster. The cards are stand-ins in real workers."""

import json
import os
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from fmhatune.host import machine
from fmhatune.store.results import Store
from support.cluster import ENVIRONMENT, Cluster
from support.standins import CARD

os.environ.update(ENVIRONMENT)
pytest.importorskip("ray")
pytestmark = pytest.mark.dsl
SCRIPT = {"48": {"check": "crash"}, "64": {"check": "wrong"}, "80": {"build": "abort"}}
ONE = "--config {} --set tile_n=32,48,64,80,96,112,128 --hd 64"


@contextmanager
def started(folder, **env):
    with closing(
        Cluster(folder, {"STAND_IN": json.dumps(SCRIPT), "RACE_LOG": str(folder / "races"), **env})
    ) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started(folder := tmp_path_factory.mktemp("nodes")) as cluster:
        cluster.add("builder", cpus=1)
        cluster.add("first", gpus=1)
        cluster.add("second", cpus=1, gpus=1, CC="no-compiler-here")
        cluster.log = folder / "races"
        yield cluster


@pytest.fixture
def on_ray(script, monkeypatch):
    from fmhatune.cluster.builds import RayCompiler
    from fmhatune.cluster.gpus import Recruiter

    monkeypatch.setattr(RayCompiler, "fetch_fa4", lambda *_: None)
    monkeypatch.setattr(Recruiter, "opener", "support.standins:open_gpu")
    monkeypatch.setattr(machine, "cards", lambda: ())


@pytest.fixture(params=["local", "ray"])
def executor(request, script, monkeypatch, tmp_path):
    """Two cards."""
    if request.param == "ray":
        request.getfixturevalue("on_ray")
        cluster = request.getfixturevalue("cluster")
        cluster.log.write_text("")
        return SimpleNamespace(flags=f"--ray {cluster.address}", log=cluster.log)
    script(SCRIPT)
    monkeypatch.setenv("RACE_LOG", str(tmp_path / "races"))
    monkeypatch.setattr(machine, "cards", lambda: tuple(replace(CARD, uuid=f"GPU-{tmp_path.name}-{n}") for n in "01"))
    return SimpleNamespace(flags="--devices all", log=tmp_path / "races")


def races(log):
    """Each one's card, length, node and number of contenders."""
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def test_one_problem_uses_every_card_and_each_fault_costs_one_variant(tune, executor):
    done = tune(f"fmha {ONE} --seq 4k {executor.flags} --json")
    statuses = {trial["config"]["tile_n"]: trial["status"] for trial in done.json["trials"]}
    assert statuses == {32: "ok", 48: "crashed", 64: "wrong", 80: "build_failed", 96: "ok", 112: "ok", 128: "ok"}
    assert (done.json["best"]["config"]["tile_n"], done.json["best"]["gpu"]) == (128, CARD.name)
    assert sum(contenders != "2" for *_, contenders in races(executor.log)) == 1

    # The second card is used only when two races overlap. Slow builds, or faults between them, can keep them apart.
    executor.log.write_text("")
    tune(f"fmha --config {{}} --set tile_n=32,96,112,128 --hd 64 --seq 8k {executor.flags}")
    assert len({card for card, *_ in races(executor.log)}) == 2
    assert sum(contenders != "2" for *_, contenders in races(executor.log)) == 1


def test_problems_are_shared_out_and_a_second_run_repeats_nothing(tune, executor):
    for _ in range(2):
        executor.log.write_text("")
        done = tune(f"fmha {ONE} --set tile_n=128 --seq 1k,2k,3k --trials 3 {executor.flags} --json")
        assert [(each["problem"]["seq"], len(each["trials"])) for each in done.json] == [
            (1024, 3),
            (2048, 3),
            (3072, 3),
        ]
        assert len(Store("results.db").results()) == 9
        assert len({card for card, *_ in races(executor.log)}) == 2


def test_different_models_are_different_results(tune, script, monkeypatch):
    monkeypatch.setattr(machine, "cards", lambda: (CARD, replace(CARD, name="NVIDIA Other", uuid="GPU-1"), CARD))
    done = tune(f"fmha {ONE} --seq 1k --trials 2 --devices 1,0 --json")
    assert [each["best"]["gpu"] for each in done.json] == ["NVIDIA Other", CARD.name]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--devices 1", "among 0"),
        ("--devices 0 --arch sm100", "arch sm100"),
        ("--ray local", "HOST:PORT"),
        ("--ray 127.0.0.1:1 --devices 0", "cannot go with"),
    ],
)
def test_bad_flags(tune, script, flags, cause):
    done = tune(f"fmha --hd 64 --seq 1k {flags}")
    assert (done.status, done.err.count("\n"), cause in done.err) == (2, 1, True)


@pytest.mark.slow
def test_the_real_compiler_and_emulator_on_a_cluster(tune, no_gpu, tmp_path, monkeypatch):
    with started(tmp_path) as cluster:
        cluster.add("builder", cpus=1, FMHATUNE_CACHE=os.environ["FMHATUNE_CACHE"])
        monkeypatch.setenv("FMHATUNE_CACHE", str(tmp_path / "coordinator"))
        best = tune(f"fmha --hd 64 --seq 1k --arch sm90 --config {{}} --ray {cluster.address} --json").json["best"]
    assert (best["status"], best["evidence"], best["tflops"]) == ("ok", "emulated", None)


@pytest.mark.slow
def test_nodes_die_and_join_in_mid_run(tune, on_ray, tmp_path):
    def after_a_race_on(node):
        deadline = time.monotonic() + 240
        while not any(race[2] == node for race in races(tmp_path / "races")):
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def upheaval():
        after_a_race_on("first")
        cluster.kill("first")
        cluster.kill("spare")
        cluster.add("late", gpus=1)

    with started(tmp_path, STAND_IN="{}") as cluster:
        cluster.add("builder", cpus=1)
        cluster.add("spare", cpus=1)
        cluster.add("first", gpus=1)
        (thread := threading.Thread(target=upheaval, daemon=True)).start()
        done = tune(f"fmha {ONE} --set kv_stages=2,3 --seq 1k,2k --ray {cluster.address} --json")
        thread.join()
    stored = Counter((r.study.problem.seq, str(r.config), r.status) for r in Store(Path("results.db")).results())
    assert (done.status, len(stored), set(stored.values()), {key[2] for key in stored}) == (0, 28, {1}, {"ok"})
    assert {race[2] for race in races(tmp_path / "races")} == {"first", "late"}
