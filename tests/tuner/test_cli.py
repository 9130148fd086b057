import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fmhatune
from fmhatune.workload import parsing

PROBLEM = "--hd 64 --seq 4k"
ONE_CONFIG = "--arch sm90 --config {}"
ENV = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


@pytest.mark.usefixtures("script")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fmha --hd 7 --seq 4k", "hd 7"),
        ("fmha --hd 64 --seq 0", "--seq"),
        ("fmha --hd 64 --seq 4k,", "--seq"),
        ("fmha --hd 64 --seq=-4", "--seq"),
        ("fmha --hd 64 --seq 4,096", "thousands separator"),
        ("fmha --hd 64 --seq 1k,1,048,576", "thousands separator"),
        (f"fmha {PROBLEM} --seq-k 32,000", "--seq-k '32,000'"),
        ("query --batch 1,024", "--batch '1,024'"),
        (f"fmha {PROBLEM} --window 4,095", "--window '4,095'"),
        ("report --db none.db", "none.db does not exist"),
        ("fmha --hd 64", "needs --seq"),
        (f"fmha {PROBLEM} --heads 3 --kv-heads 2", "multiple of kv_heads"),
        (f"fmha {PROBLEM} --dtype fp8", "fp8"),
        (f"fmha {PROBLEM} --arch sm80", "sm80"),
        (f"fmha {PROBLEM} --timing fast", "fast"),
        (f"fmha {PROBLEM} --time soon", "--time"),
        (f"fmha {PROBLEM} --trials 0", "--trials"),
        (f"fmha {PROBLEM} --set tile=1", "unknown knob 'tile'"),
        (f"fmha {PROBLEM} --set p_path=tmem", "no value 'tmem'"),
        (f"fmha {PROBLEM} --set p_path", "KNOB=VALUE"),
        (f"fmha {PROBLEM} --set tile_m=64 --set thread_layout=3wg", "MMA shape"),
        (f"fmha {PROBLEM} --batch 4k", "too large for the NVIDIA Stand-in"),
        (f"fmha {PROBLEM} --bundle none", "cannot read the bundle"),
        (f"fmha {PROBLEM} --db .", "folder"),
        (f"fmha {PROBLEM} --nonsense", "--nonsense"),
        (f"check {PROBLEM} --config {{", "not valid JSON"),
        (f"check {PROBLEM} --config [1]", "JSON object"),
        (f"check {PROBLEM} --config none.json", "none.json"),
        (f'check {PROBLEM} --config {{"tile_n":64,"tile_n":96}}', "twice"),
        ('check --hd 256 --seq 4k --config {"tile_n":256}', "illegal"),
        ("check --hd 64 --seq 1k,4k", "one problem"),
        (f"build {PROBLEM} --out .", "folder"),
        (f"build {PROBLEM}", "--out"),
        ("bench --suite all", "no suite"),
        ("query --status fine", "fine"),
        ("nonsense", "nonsense"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tune, line, cause):
    done = tune(line)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
    assert list(Path().iterdir()) == []


@pytest.mark.usefixtures("script")
def test_a_database_that_cannot_be_made_is_named(tune):
    Path("file").touch()
    done = tune(f"fmha {PROBLEM} --db file/x.db")
    assert (done.status, "cannot write the database file/x.db" in done.err) == (2, True)


def test_a_list_that_looks_like_one_number_says_how_it_was_read(tune):
    done = tune(f"space --hd 64 --seq 16,384 {ONE_CONFIG} --json")
    assert [each["problem"]["seq"] for each in done.json] == [16, 384]
    assert (done.err.count("\n"), "--seq was read as two lengths, 16 and 384" in done.err) == (1, True)
    assert "--batch was read as two sizes" in tune("query --batch 1,128 --json").err
    for plain in ("1k,4k", "512,1024", "1024,512", "16,384k"):
        assert tune(f"space --hd 64 --seq {plain} {ONE_CONFIG}").err == ""


@pytest.mark.parametrize("sizes", ["--hd 64 --seq 1k", "--hd 64,32 --seq 1k,2k"])
def test_space_prints_plain_json_a_problem_at_a_time(tune, sizes):
    done = tune(f"space {sizes} {ONE_CONFIG} --set tile_n=64,96 --json")
    assert done.out == json.dumps(done.json, indent=2) + "\n"
    answers = done.json if "," in sizes else [done.json]
    assert [[config["tile_n"] for config in each["configs"]] for each in answers] == [[64, 96]] * len(answers)


def test_space_prints_nothing_if_a_later_problem_is_refused(tune):
    done = tune('space --hd 64,256 --seq 1k --arch sm90 --json --config {"tile_n":256}')
    assert (done.status, done.out) == (2, "")


@pytest.mark.usefixtures("script")
def test_numpy_scalars_are_numbers_to_tune():
    sizes = {"hd": np.int64(64), "seq": np.int32(1024), "window": (np.int64(127), np.int64(0)), "causal": np.True_}
    run = fmhatune.tune(**sizes, trials=np.int64(1), seed=np.uint8(3), config={}, knobs={"tile_n": np.array([96])})
    assert json.loads(json.dumps(run.to_json()))["problem"]["window"] == [127, 0]
    assert fmhatune.results()[["hd", "seq", "tile_n"]].to_numpy().tolist() == [[64, 1024, 96]]


@pytest.mark.parametrize("line", ["--help", "fmha --help", f"space {PROBLEM} --arch sm90", f"space {PROBLEM}"])
def test_help_and_space_import_nothing_heavy(line):
    command = [sys.executable, "-X", "importtime", "-m", "fmhatune", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=ENV)
    imported = {row.split("|")[-1].strip().partition(".")[0] for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "cutlass", "optuna", "sqlalchemy", "pandas"}


def test_space_accounts_for_every_config(tune):
    import math

    space = tune("space --hd 256 --seq 4k --arch sm90 --set kv_stages=2 --set tile_n=64,128 --json").json
    assert space["knobs"]["tile_n"] == [64, 128]
    assert space["legal"] + sum(space["rejected"].values()) == math.prod(map(len, space["knobs"].values()))
    assert len(space["configs"]) == space["legal"]
    assert {"MMA shape", "registers", "shared memory"} <= {reason.partition(":")[0] for reason in space["rejected"]}


def test_a_sample_follows_its_seed(tune):
    line = f"space {PROBLEM} --arch sm90 --set tile_n=64 --json --sample 5 --seed"
    one, same, other = (tune(line, seed).json["configs"] for seed in (1, 1, 2))
    assert len(one) == 5
    assert one == same != other


@pytest.mark.usefixtures("script")
def test_knobs_left_out_take_values_that_are_legal_with_the_rest(tune):
    config = tune(f'check {PROBLEM} --json --config {{"tile_m":64}}').json["config"]
    assert (config["tile_m"], config["thread_layout"]) == (64, "1wg")


@pytest.mark.usefixtures("script")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_names_its_config(tune, encoding):
    best = tune(f"fmha {PROBLEM} --set tile_n=96 --trials 1 --json").json["best"]
    Path("c.json").write_text(json.dumps(tune("export --json").json), encoding=encoding)
    assert tune(f"check {PROBLEM} --config c.json --json").json["config"] == best["config"]


def test_durations():
    assert [parsing.seconds(text) for text in ("90", "1.5m", "1h30m", " 2M ")] == [90, 90, 5400, 120]


@pytest.mark.usefixtures("no_gpu")
def test_with_no_gpu_doctor_says_how_to_measure_and_bench_refuses(tune):
    report = tune("doctor --json").json
    (measure,) = (ability for ability in report["abilities"] if ability["name"] == "measure")
    assert (report["arch"], measure["ok"]) == ("sm100", False)
    assert "--bundle" in measure["detail"]
    assert tune(f"bench {PROBLEM}").status == 2
