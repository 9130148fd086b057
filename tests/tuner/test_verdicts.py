import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fmhatune.records import PeerResult, Resources, Result, Standing, Timing
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import Problem
from support.stored import STUDY, add

PROBLEM = "--hd 64 --seq 4k"


def test_the_winner_comes_with_its_ties_and_its_gain(tune, script):
    script({96: {"us": 80}, 80: {"us": 80.2}, 64: {"us": 82}})
    done = tune(f"fmha {PROBLEM} --config {{}} --set tile_n=64,80,96,128 --json").json
    assert [config["tile_n"] for config in done["tied"]] == [80]
    assert done["best"]["final"] == {
        **{"low_us": 80, "high_us": 80, "tied": True, "joules": 0.07},
        **dict.fromkeys(("gain", "gain_low", "gain_high"), 1.25),
    }
    assert tune(f"best {PROBLEM} --json").json == done["best"]


@pytest.mark.parametrize(("likes", "answer"), [({"p_path": "smem"}, "smem"), ({"p_path": "rmem"}, "rmem"), ({}, "tie")])
def test_ablate(tune, script, likes, answer):
    script({128: {"us": 20, "likes": likes}})
    narrow = "--set tile_n=128 --set tile_m=192 --set ctas=1 --set kv_stages=2"
    found = tune(f"ablate {PROBLEM} --knob p_path --trials 3 --pairs 2 {narrow} --json").json
    assert (found["answer"], [side["trials"] for side in found["bests"]]) == (answer, [3, 3])
    assert found["matched"][0]["time_ratio"] == pytest.approx(20 / 19 if likes else 1)
    assert len(found["pairs"]) == 2
    for one, other in ([entry["result"]["config"] for entry in pair] for pair in found["pairs"]):
        assert [name for name in one if one[name] != other[name]] == ["p_path"]


@pytest.mark.usefixtures("script")
def test_ablate_says_when_only_one_value_is_legal(tune):
    done = tune(f"ablate {PROBLEM} --knob tile_m --set thread_layout=3wg --set tile_n=64")
    assert "answer: only one is legal" in done.out
    assert "MMA shape" in done.out
    assert tune(f"ablate {PROBLEM} --knob tile --set tile_n=64").status == 2


@pytest.mark.parametrize(
    ("b", "verdict", "status"),
    [
        ({"us": 105}, "slower", 1),
        ({"us": 100.5}, "same", 0),
        ({"us": 90}, "faster", 0),
        ({"check": "wrong"}, "wrong", 1),
    ],
)
def test_compare_bundles(tune, script, b, verdict, status):
    script({96: b})
    tune(f"build {PROBLEM} --config {{}} --set tile_n=128,64 --all --out a")
    tune(f"build {PROBLEM} --config {{}} --set tile_n=96,64 --all --out b")
    done = tune("compare a b --json --out r.md --out r.json")
    assert (done.status, done.json["paired"], done.json["shapes"][0]["verdict"]) == (status, True, verdict)
    assert json.loads(Path("r.json").read_text()) == done.json
    assert f"| {verdict} |" in Path("r.md").read_text()


def test_in_turns_noise_and_drift_raise_no_alarm_and_five_percent_does(tune, script, monkeypatch):
    monkeypatch.setenv("NOISY", "1")
    script({96: {"us": 105}})
    for name, tile_n in (("a", 128), ("b", 96)):
        tune(f"build {PROBLEM} --config {{}} --set tile_n={tile_n} --out {name}")
    assert sum(tune(f"compare a a --hd 64 --seq {4096 + number}").status for number in range(20)) <= 1
    assert tune("compare a b").status == 1


def measure(chance, label, us, peer=True, study=STUDY, spill_bytes=0):
    """A final race with 1% noise on each sample, on a card that drifts over 3% between runs."""
    study, drift = replace(study, label=label), chance.uniform(0.985, 1.015)
    own, theirs = (Timing([time * drift * chance.gauss(1, 0.01) for _ in range(60)]) for time in (us, 110))
    result = Result(study, {"tile_n": 128}, "ok", "measured", Resources(0, 0, 128, spill_bytes), own.time_us)
    result, cudnn = replace(result, standing=Standing(us, us, True)), PeerResult(study.problem, "cudnn", "ok", 110)
    store, run = Store("results.db"), Run.start(study)
    store.add(run, result)
    store.add_final(run, [result], [cudnn] * peer, [(result, own), *[(cudnn, theirs)] * peer])


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(("peer", "slow_us"), [(True, 105), (False, 108)])
def test_between_runs_drift_raises_no_alarm_and_a_slowdown_does(tune, peer, slow_us):
    """With no peer in both races, only a slowdown of over twice the drift is sure to stand out from it."""
    chance, alarms = random.Random(0), 0
    for number in range(20):
        measure(chance, f"a{number}", 100, peer)
        measure(chance, f"b{number}", 100, peer)
        alarms += tune(f"compare a{number} b{number}").status
    assert alarms <= 1
    measure(chance, "slow", slow_us, peer, spill_bytes=16)
    done = tune("compare a0 slow")
    assert done.status == 1
    assert "Unpaired" in done.out
    assert "0 to 16" in done.out


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("other", [{"gpu": "NVIDIA H200"}, {"timing": "rested"}])
def test_compare_refuses_to_mix_cards_or_modes(tune, other):
    add(db="a.db")
    add(replace(STUDY, **other), db="b.db")
    done = tune("compare a.db b.db")
    assert done.status == 2
    assert f"{next(iter(other))} differs" in done.err


@pytest.mark.usefixtures("no_gpu")
def test_a_stored_wrong_output_is_a_regression_and_a_label_stays_text(tune):
    label = "<b>|[x](y)"
    add(replace(STUDY, label="old"))
    add(replace(STUDY, label="old", problem=Problem.of(64, 1024)))
    add(replace(STUDY, label=label), status="wrong", time_us=None)
    done = tune("compare --json --out r.md old", label)
    assert (done.status, [shape["verdict"] for shape in done.json["shapes"]]) == (1, ["wrong", "undecided"])
    assert not re.search(r"(?<!\\)[<\[]", Path("r.md").read_text())
    assert tune("compare old missing").status == 2
