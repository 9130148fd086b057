import csv
import io
import json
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

from fmhatune.errors import UsageError
from fmhatune.store import schema
from fmhatune.store.results import Store
from fmhatune_kernels.problem import Problem
from support.stored import STUDY, add, write_many

pytestmark = pytest.mark.usefixtures("no_gpu")
ROOT = Path(__file__).parents[2]
EMULATED = replace(STUDY, arch="sm100", gpu=None, driver=None, timing=None)


def test_the_migrations_make_the_schema():
    with Store("r.db").database.transaction() as connection:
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


@pytest.mark.parametrize("command", ["query", "best --hd 64 --seq 4k", "export", "fmha --hd 64 --seq 4k"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("my notes"), "not a database"),
        (lambda path: _sql(path, "CREATE TABLE theirs (x)"), "not an fmhatune database"),
        (_newer, "newer version"),
        (_cut, "malformed"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(tune, command, make, cause):
    make(path := Path("x.db"))
    before = path.read_bytes()
    done = tune(f"{command} --db x.db")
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


def test_a_damaged_row_is_named():
    add()
    _sql("results.db", "UPDATE results SET config = 'x'")
    with pytest.raises(UsageError, match="damaged result"):
        Store("results.db").results()


def test_the_committed_results_are_measurements_of_todays_kernels(tune):
    shutil.copy(ROOT / "results.db", "results.db")
    done = tune("export --arch sm90 --json --out configs.json")
    assert "stale" not in done.err
    assert done.json in [json.loads(path.read_text()) for path in (ROOT / "configs").glob("*.json")]
    assert {result["evidence"] for result in done.json["results"]} == {"measured"}
