"""Each variant has one speed, whoever asks, and its knobs come in one order."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import fmhatune
from fmhatune.catalog.families import family_of
from fmhatune.records import Standing
from fmhatune_kernels.problem import FIELDS
from support.stored import STUDY, add, copy_h200_results

pytestmark = pytest.mark.usefixtures("no_gpu")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def shipped():
    shutil.copy(ROOT / "results.db", "results.db")


def test_a_trial_is_placed_by_its_score_and_keeps_its_raw_reading(tune):
    add(config={"tile_n": 128}, time_us=100.0, score_us=200.0, standing=Standing(99, 101, tied=True))
    add(config={"tile_n": 96}, time_us=120.0, score_us=260.0, standing=Standing(119, 121, tied=False))
    add(config={"tile_n": 64}, time_us=90.0, score_us=220.0)
    listed = tune("query --json").json
    assert [(each["time_us"], each.get("raw_time_us")) for each in listed] == [
        (100, None),
        (pytest.approx(110), 90),
        (120, None),
    ]
    assert tune("query --json --set tile_n=64 --limit 1").json == listed[1:2]
    frame = fmhatune.results()
    assert list(frame.tflops) == [each["tflops"] for each in listed]
    assert frame.raw_tflops[1] == listed[1]["raw_tflops"] > listed[0]["tflops"]


def test_a_trial_that_no_final_has_confirmed_is_not_ahead_of_the_winner(tune):
    add(config={"tile_n": 128}, time_us=100.0, score_us=100.0, standing=Standing(99, 101, tied=True))
    add(config={"tile_n": 64}, time_us=80.0, score_us=90.0)
    assert [(each["config"]["tile_n"], each["time_us"]) for each in tune("query --json").json] == [
        (128, 100),
        (64, 100),
    ]


@pytest.mark.usefixtures("shipped")
def test_no_shipped_loser_seems_to_win():
    frame = fmhatune.results().dropna(subset="tflops")
    for _, study in frame.groupby([name for name in (*FIELDS, "gpu", "source_hash") if name in frame], dropna=False):
        assert study.tflops.is_monotonic_decreasing


def test_a_recorded_trial_on_a_fast_clock_is_placed_by_its_score(tune):
    copy_h200_results()
    tenth = tune("query --hd 128 --seq 4k --no-causal --gpu H200 --json").json[9]
    assert (tenth["tflops"], tenth["raw_tflops"]) == pytest.approx((729.7, 775.1), abs=0.05)


def test_a_search_gives_the_speeds_that_a_query_does(tune, script):
    script({112: {"us": 120, "first_us": 80}})
    done = tune("fmha --hd 64 --seq 4k --json --config {} --set tile_n=48,64,80,96,112,128")
    speeds = [
        {t["config"]["tile_n"]: t["tflops"] for t in each} for each in (done.json["trials"], tune("query --json").json)
    ]
    assert speeds[0] == speeds[1]
    assert "] a raw " in done.err


@pytest.mark.usefixtures("shipped")
def test_knobs_come_in_their_generators_order(tune):
    declared = [knob.name for knob in family_of("sm90").knobs]
    assert list(tune("best --hd 64 --seq 4k --json").json["config"]) == declared
    assert [name for name in fmhatune.results().query("arch == 'sm90'").columns if name in declared] == declared
    add(replace(STUDY, family="mine"), config={"warps": 4, "unroll": 2})
    assert "warps=4 unroll=2" in tune("query --family mine.py").out


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("width", [30, 60, 80, 120])
def test_a_table_fits_the_terminal_and_loses_no_word(tune, monkeypatch, width):
    query = "query --hd 64 --seq 4k --dtype bf16 --no-causal --no-backward --gpu H100"
    whole = tune(query).out.splitlines()[2:]
    monkeypatch.setenv("COLUMNS", str(width))
    fitted = tune(query).out.splitlines()[2:]
    assert max(map(len, fitted)) <= width
    assert {word for line in whole[2:] for word in line.split()} <= {word for line in fitted for word in line.split()}


def test_estimates_under_a_label_do_not_hide_a_measurement(tune):
    add()
    add(replace(STUDY, arch="sm100", gpu=None, label="a"), evidence="emulated", time_us=None, estimated_tflops=900.0)
    assert tune("best --hd 64 --seq 4k --json").json["arch"] == "sm90"
    assert tune("best --hd 64 --seq 4k --label a --json").json["arch"] == "sm100"
