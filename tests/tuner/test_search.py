import json
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import fmhatune
from fmhatune.build import compiler
from fmhatune.catalog.families import families_of, family_of
from fmhatune.estimate.untuned import untuned_config
from fmhatune.host import machine
from fmhatune.store.results import Store
from fmhatune_kernels.problem import Problem, Spec

pytestmark = pytest.mark.usefixtures("script")
FMHA = "fmha --hd 64 --seq 4k --json --set ctas=1 --set q_path=smem --set o_path=smem --set tile_m=192"
FIVE = FMHA + " --config {} --set tile_n=64,80,96,112,128"


def statuses(done):
    return {trial["config"]["tile_n"]: trial["status"] for trial in done.json["trials"]}


def test_the_default_goes_first_and_no_variant_runs_twice(tune):
    done = tune(f"{FMHA} --trials 40")
    configs = [trial["config"] for trial in done.json["trials"]]
    assert configs[0] == family_of("sm90").default(Spec(64, "bf16", False))
    assert len({json.dumps(config) for config in configs}) == 40
    assert {config["p_path"] for config in configs} == {"rmem", "smem"}
    assert {trial["status"] for trial in done.json["trials"]} == {"ok"}
    assert done.json["best"]["tflops"] == pytest.approx(4 * 64 * 4096**2 * 128 / 100e6)


def test_the_search_finds_a_best_that_is_three_knobs_from_the_default(tune, script):
    script({112: {"us": 95, "likes": {"p_path": "smem", "schedule": "grid"}}})
    assert tune(f"{FMHA} --trials 64").json["best"]["time_us"] == 93


def test_the_same_command_resumes(tune):
    first = tune(f"{FMHA} --trials 3").json["trials"]
    second = tune(f"{FMHA} --trials 5").json["trials"]
    assert [trial["config"] for trial in second[:3]] == [trial["config"] for trial in first]
    assert len(tune(f"{FMHA} --trials 5").json["trials"]) == len(tune("query --json").json) == 5


def test_a_seed_decides_the_search(tune):
    one, other = (tune(f"{FMHA} --trials 10 --seed 3 --db {name}").json["trials"] for name in "ab")
    assert [trial["config"] for trial in one] == [trial["config"] for trial in other]


def test_a_space_that_runs_out_ends_the_search(tune):
    assert len(tune(f"{FIVE} --trials 99").json["trials"]) == 5


def test_a_time_limit_still_gives_a_result(tune):
    assert len(tune(f"{FMHA} --time 0.001s").json["trials"]) == 1


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"check": "crash"}, "crashed"),
        ({"check": "raise"}, "crashed"),
        ({"race": "crash"}, "crashed"),
        ({"final": "crash"}, "crashed"),
        ({"check": "wrong", "us": 1}, "wrong"),
        ({"build": "abort"}, "build_failed"),
    ],
)
def test_one_bad_variant_costs_no_other(tune, script, fault, status):
    script({112: fault})
    done = tune(FIVE)
    assert statuses(done) == {128: "ok", 112: status, 96: "ok", 80: "ok", 64: "ok"}
    (bad,) = tune(f"query --json --status {status}").json
    assert (bad["tflops"], bad["time_us"]) == (None, None)
    assert bad["detail"]
    assert done.json["best"]["config"]["tile_n"] == 128


def test_a_hang_is_a_timeout_and_leaves_no_process(tune, script):
    script({112: {"check": "hang"}})
    assert Counter(statuses(tune(f"{FIVE} --timeout 3s")).values()) == {"ok": 4, "timeout": 1}
    assert not Path("/proc", Path("hung.pid").read_text()).exists()


def test_a_lucky_reading_does_not_win(tune, script):
    script({112: {"us": 120, "first_us": 80}})
    assert tune(FIVE).json["best"]["config"]["tile_n"] == 128
    assert tune("best --hd 64 --seq 4k --json").json["config"]["tile_n"] == 128


def test_the_untuned_config_is_tried_and_races_in_the_final_even_after_a_poor_trial(tune, script):
    untuned = untuned_config(families_of("sm90"), Problem.of(128, 4096))
    script({keys: {"us": 100} for keys in (32, 48, 64, 80)} | {untuned["tile_n"]: {"us": 90, "first_us": 130}})
    done = tune("fmha --hd 128 --seq 4k --json --trials 12 --set tile_n=32,48,64,80,128 --set p_path=rmem")
    default, second, *others = Store("results.db").results()
    assert (second.config, default.config == untuned) == (untuned, False)
    assert sum(other.score_us < second.score_us for other in others) >= 4
    assert (second.finalist, done.json["best"]["config"]) == (True, untuned)


def test_a_narrowed_run_does_not_unseat_the_best(tune):
    tune(FIVE)
    assert tune(f"{FMHA} --set tile_n=32 --trials 2").json["best"]["config"]["tile_n"] == 32
    assert tune("best --hd 64 --seq 4k --json").json["config"]["tile_n"] == 128


def test_no_variant_passing_is_a_verdict(tune, script):
    script({128: {"check": "wrong"}})
    done = tune(f"{FMHA} --trials 1")
    assert (done.status, done.json["best"]) == (1, None)
    assert tune("best --hd 64 --seq 4k").status == 1


def test_peers_race_the_finalists(tune):
    peers = {peer["name"]: peer for peer in tune(FIVE).json["peers"]}
    assert peers["cudnn"]["speedup"] == pytest.approx(1.1)
    assert (peers["flash"]["status"], peers["flash"]["tflops"]) == ("unavailable", None)
    with closing(sqlite3.connect("results.db")) as db:
        query = "SELECT samples_us, throttle_reasons FROM timings WHERE peer_id IS NOT NULL"
        ((samples, reasons),) = db.execute(query).fetchall()
    assert (set(json.loads(samples)), json.loads(reasons)) == ({110.0}, ["power_cap"])


@pytest.mark.parametrize("change", ["timing", "label", "source", "dsl", "driver"])
def test_results_of_another_study_are_not_reused(tune, monkeypatch, change):
    two = FMHA + " --config {} --set tile_n=112,128"
    tune(two)
    if change == "source":
        monkeypatch.setitem(vars(family_of("sm90")), "source_hash", "edited")
        monkeypatch.setitem(vars(family_of("sm90")), "source_hashes", ("edited",))
        monkeypatch.setitem(vars(family_of("sm90")), "build_hash", "edited")
    if change == "dsl":
        monkeypatch.setattr(compiler, "version", lambda _: "4.10.0")
        monkeypatch.setattr(machine, "installed", lambda _: "4.10.0")
    if change == "driver":
        upgraded = replace(machine.cards()[0], driver="590.1")
        monkeypatch.setattr(machine, "cards", lambda: (upgraded,))
    if change in ("source", "dsl", "driver"):
        assert f"stale result, so tune again ({change}" in tune("best --hd 64 --seq 4k").err
    tune(f"{two} " + {"timing": "--timing rested", "label": "--label x"}.get(change, ""))
    assert len(tune("query --json").json) == 4
    assert len(list(Path("cache/kernels").iterdir())) == (4 if change in ("source", "dsl") else 2)


def test_several_problems_give_a_list(tune):
    done = tune("fmha --hd 64 --seq 1k,4K --set tile_n=128 --trials 1 --json")
    assert [(each["best"]["problem"]["seq"], each["best"]["problem"]["batch"]) for each in done.json] == [
        (1024, 16),
        (4096, 4),
    ]


def test_the_table_has_the_best_beside_the_peers(tune):
    out = tune("fmha --hd 64 --seq 4k --set tile_n=96,128 --trials 3").out
    assert "batch=4 heads=32 kv_heads=32 dtype=bf16" in out
    assert "(the best)" in out
    assert "ours is 1.100x" in out


def test_bench_times_the_stored_best_and_stores_nothing(tune, script):
    script({96: {"us": 55}})
    tune(FIVE)
    cell = tune("bench --hd 64 --seq 4k --json").json
    assert (cell["best"]["config"]["tile_n"], cell["better_peer"], cell["speedup"]) == (96, "cudnn", 2.0)
    assert tune("bench --hd 64 --seq 4k --set tile_n=128 --json").json["speedup"] == pytest.approx(1.1)
    assert "18 cells: geometric mean" in tune("bench --suite grid").out
    assert len(tune("query --json").json) == 5


def test_from_python():
    run = fmhatune.tune(hd=64, seq=4096, trials=3, causal=True)
    frame = fmhatune.results("results.db")
    assert len(frame) == len(run.trials) == 3
    assert frame.tflops.max() == run.best.tflops
    assert frame.causal.all()
    assert set(frame.tile_n) == {trial.config["tile_n"] for trial in run.trials}
    with pytest.raises(ValueError, match="hd 7"):
        fmhatune.tune(hd=7, seq=4096)


@pytest.mark.parametrize(("timing", "long_turns"), [("sustained", True), ("rested", None)])
def test_a_sustained_final_has_long_turns(script, tune, timing, long_turns):
    script({})
    assert tune(f"fmha --hd 64 --seq 4k --trials 2 --timing {timing}").status == 0
    assert tune("best --hd 64 --seq 4k --json").json.get("long_turns") is long_turns
