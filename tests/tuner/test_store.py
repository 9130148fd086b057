import csv
import io
import json
import random
import shutil
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fmhatune.records import Resources, Result, Standing
from fmhatune.store import schema
from fmhatune.store.choose import in_order
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import Problem
from support.stored import STUDY, add, write_many

pytestmark = pytest.mark.usefixtures("no_gpu")
ROOT = Path(__file__).parents[2]
EMULATED = replace(STUDY, arch="sm100", gpu=None, driver=None, timing=None)


@pytest.mark.filterwarnings("ignore:.*expression-based index")
def test_the_migrations_make_the_schema():
    with Store("r.db").database.transaction() as connection:
        # Alembic cannot compare an index on an expression, so SQLite is asked whether it serves today's.
        first = f"EXPLAIN QUERY PLAN SELECT id FROM results WHERE run_id = '' ORDER BY {schema.RANK_SQL} LIMIT 1"
        [(*_, plan)] = connection.exec_driver_sql(first).all()
        assert "ix_results_rank" in plan
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_a_result_comes_back_as_it_went_in():
    assert [add(time_us=12.5)] == Store("results.db").results()


@pytest.mark.parametrize("change", ["status = 'wrong'", "evidence = 'emulated'", "evidence = 'compiled'"])
def test_the_schema_forbids_an_unearned_throughput(change):
    add()
    with closing(sqlite3.connect("results.db")) as db, pytest.raises(sqlite3.IntegrityError):
        db.execute(f"UPDATE results SET {change}")


def test_a_reader_does_not_lock_out_two_tuners():
    add()
    with closing(sqlite3.connect("results.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM results").fetchall()
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            list(pool.map(write_many, [50, 50]))
    assert len(Store("results.db").results()) == 101


def test_tuners_may_create_the_file_together():
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        list(pool.map(write_many, [2] * 4))
    assert len(Store("results.db").results()) == 8


def _sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def _newer(path):
    add(db=path)
    _sql(path, "UPDATE alembic_version SET version_num = '9999'")


def _cut(path):
    add(db=path)
    path.write_bytes(path.read_bytes()[:5000])


def _cut_in_its_last_page(path):
    add(db=path)
    path.write_bytes(path.read_bytes()[:-100])


def _with_a_page_overwritten(path):
    add(db=path)
    path.write_bytes(path.read_bytes()[:-4096] + b"x" * 4096)


@pytest.mark.parametrize(
    "command",
    ["query --db", "best --hd 64 --seq 4k --db", "export --db", "fmha --hd 64 --seq 4k --db", "report --db", "merge"],
)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("my notes"), "not a database"),
        (lambda path: _sql(path, "CREATE TABLE theirs (x)"), "not an fmhatune database"),
        (_newer, "newer version"),
        (_cut, "malformed"),
        (_cut_in_its_last_page, "damaged"),
        (_with_a_page_overwritten, "the database x.db"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(tune, command, make, cause):
    make(path := Path("x.db"))
    before = path.read_bytes()
    done = tune(f"{command} x.db")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err
    assert path.read_bytes() == before
    assert list(Path().iterdir()) == [path]


def test_reading_creates_nothing(tune):
    assert tune("query --json").json == []
    assert tune("best --hd 64 --seq 4k").status == tune("export").status == 1
    assert list(Path().iterdir()) == []


def test_best_never_ranks_across_cards_or_modes(tune):
    add(replace(STUDY, gpu="NVIDIA H200"), time_us=1)
    add(time_us=300)
    wanted = add(time_us=200)
    add(replace(STUDY, timing="rested"), time_us=2)
    add(status="wrong", time_us=None)
    assert tune("best --hd 64 --seq 4k --json").json == wanted.to_json()
    assert "NVIDIA H100" in tune("best --hd 64 --seq 4k").out
    assert tune("best --hd 64 --seq 4k --json --timing rested").json["time_us"] == 2
    assert tune("best --hd 64 --seq 4k --json --gpu h200").json["time_us"] == 1
    assert tune("best --hd 64 --seq 4k --causal").status == 1


def test_with_no_gpu_the_latest_architecture_answers(tune):
    add()
    add(EMULATED, evidence="emulated", time_us=None, estimated_tflops=900.0)
    best = tune("best --hd 64 --seq 4k --json").json
    assert (best["arch"], best["tflops"], best["estimated_tflops"]) == ("sm100", None, 900)
    assert tune("best --hd 64 --seq 4k --arch sm90 --json").json["evidence"] == "measured"
    assert len(tune("query --json").json) == 2
    assert "estimate" in tune("export --json").json["note"]


def test_query_filters_by_what_is_given_and_no_default(tune):
    add()
    add(replace(STUDY, problem=Problem.of(64, 4096, batch=1, causal=True)), config={"tile_n": 64})
    counts = {"--seq 4k": 2, "--batch 1": 1, "--causal": 1, "--no-causal": 1, "--hd 128": 0, "--set tile_n=64": 1}
    assert {flags: len(tune(f"query --json {flags}").json) for flags in counts} == counts


def test_a_label_stays_text(tune):
    label = "=cmd|' /C x'!A0\"; DROP TABLE runs; [bold]\x1b[2J"
    add(replace(STUDY, label=label))
    assert tune("query --json --label", label).json[0]["label"] == label
    assert next(csv.DictReader(io.StringIO(tune("query --csv").out)))["label"] == f"'{label}"
    assert "[bold]\\x1b[2J" in tune("query").out


def test_export_of_one_problem_leaves_the_whole_export_alone(tune):
    add()
    add(replace(STUDY, problem=Problem.of(128, 1024)))
    tune("export")
    tune("export --hd 64 --seq 4k")
    whole = json.loads(Path("configs/h100.json").read_text())
    assert (whole["version"], whole["gpu"], len(whole["results"])) == (1, "NVIDIA H100", 2)
    assert len(list(Path("configs").iterdir())) == 2


def test_export_will_not_overwrite_a_database(tune):
    add()
    assert tune("export --out results.db").status == 2
    assert len(Store("results.db").results()) == 1


def test_merge_adds_each_result_once(tune):
    add()
    add(db="a.db")
    add(db="b ?#%.db")
    assert tune("merge --json a.db", "b ?#%.db").json["added"] == 2
    assert tune("merge --json a.db results.db").json["added"] == 0
    assert len(Store("results.db").results()) == 3


def test_merge_is_all_or_nothing(tune):
    add(db="a.db")
    assert tune("merge a.db missing.db").status == 2
    assert not Path("results.db").exists()


@pytest.mark.parametrize("change", ["results SET config = 'x'", "results SET time_us = 0", "runs SET window = 'x'"])
@pytest.mark.parametrize("command", ["query", "export", "report"])
def test_a_damaged_row_is_named(tune, command, change):
    add()
    _sql("results.db", f"UPDATE {change}")
    done = tune(command)
    assert (done.status, done.err.count("\n"), "damaged result" in done.err) == (2, 1, True)


def test_an_estimate_does_not_hide_a_measurement(tune):
    other = replace(EMULATED, problem=Problem.of(128, 1024))
    add()
    for study in (EMULATED, other):
        add(study, evidence="emulated", time_us=None, estimated_tflops=900.0)
    for line in ("best --hd 64 --seq 4k", "best --hd 64 --seq 4k --arch sm100 --json", "export"):
        assert tune(line).err.count("(NVIDIA H100): pass --arch sm90") == 1
    for line in ("best --hd 64 --seq 4k --arch sm90", "best --hd 128 --seq 1k"):
        assert "--arch" not in tune(line).err


def test_a_limit_gives_the_start_of_the_whole_list(tune):
    chance, store = random.Random(0), Store("results.db")
    studies = [replace(STUDY, problem=Problem.of(64, seq), label=label) for seq in (512, 64) for label in (None, "a")]
    for _ in range(40):
        time_us, score_us = (float(chance.randint(1, 4)) for _ in range(2))
        timed = {"status": "ok", "time_us": time_us, "score_us": score_us}
        outcomes = [timed, timed | {"standing": Standing(1, 4, tied=True)}, {"status": "wrong"}]
        outcome = chance.choice([*outcomes, {"status": "ok", "estimated_tflops": time_us}])
        config, study = {"tile_n": chance.choice([64, 96]), "fast": chance.random() < 0.5}, chance.choice(studies)
        store.add(Run.start(study), Result(study, config, evidence="measured", resources=Resources(0, 0), **outcome))
    filters = {
        "": lambda result: True,
        "--status wrong --gpu h100": lambda result: result.status == "wrong",
        "--set fast=true --set tile_n=96,7": lambda result: result.config == {"tile_n": 96, "fast": True},
    }
    for flags, wanted in filters.items():
        expected = [result.to_json() for result in in_order(filter(wanted, store.placed(store.results())))]
        assert tune(f"query --json {flags}").json == expected
        assert tune(f"query --json --limit 13 {flags}").json == expected[:13]
    assert "unknown knob 'tile'" in tune("query --set tile=1").err


def test_a_workload_narrows_a_comparison_of_stored_results(tune):
    for db in ("a.db", "b.db"):
        add(db=db)
        add(replace(STUDY, problem=Problem.of(128, 1024)), db=db)
    Path("mix.csv").write_text("hd,seq\n128,1k")
    assert len(tune("compare a.db b.db --workload mix.csv --json").json["shapes"]) == 1


@pytest.mark.parametrize("table", sorted((ROOT / "configs").glob("*.json")), ids=lambda path: path.stem)
def test_the_committed_results_are_measurements_of_todays_kernels(tune, table):
    shutil.copy(ROOT / "results.db", "results.db")
    committed = json.loads(table.read_text())
    done = tune("export --arch sm90 --json --out configs.json --gpu", committed["gpu"])
    assert "stale" not in done.err
    assert done.json == committed
    assert {result["evidence"] for result in done.json["results"]} == {"measured"}


def test_an_export_of_everything_names_the_cards_that_it_leaves_out(tune, no_gpu):
    add(replace(STUDY, gpu="NVIDIA H200"))
    add(replace(STUDY, gpu="NVIDIA H100"))
    assert "also holds results of the NVIDIA H200: pass --gpu" in tune("export --out table.json").err
    assert "also holds" not in tune("export --gpu h100 --out table.json").err


def test_results_in_short_turns_stay_readable_and_are_not_ranked_with_long_ones(tune):
    long = replace(STUDY, long_turns=True)
    add(long, time_us=120.0, db="long.db")
    add(time_us=100.0, db="short.db")
    assert "sustained timing in short turns" in tune("best --hd 64 --seq 4k --db short.db").out
    assert "long_turns" not in tune("best --hd 64 --seq 4k --json --db short.db").json
    assert "their timing differs" in tune("compare short.db long.db").err
    assert tune("merge long.db short.db").status == 0
    best = tune("best --hd 64 --seq 4k --json").json
    assert (best["time_us"], best["timing"], best["long_turns"]) == (120.0, "sustained", True)
    assert sorted(each["time_us"] for each in tune("query --timing sustained --json").json) == [100.0, 120.0]
