"""Reading leaves a database's bytes and its folder as they were. The first write migrates it and turns on WAL."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import Column, Integer, MetaData, Table, select

import fmhatune
from fmhatune.catalog.families import family_of
from fmhatune.report.service import make_app
from fmhatune.store import database, schema
from fmhatune.store.results import Store
from support.stored import STUDY, add

pytestmark = pytest.mark.usefixtures("no_gpu")
DB = Path("kept/results.db")
READERS = ("query --db", "best --hd 64 --seq 4k --db", "export --db", "report --db", "merge", f"compare {DB}")
LATER = """
from alembic import op
from sqlalchemy import Column, Integer

revision, down_revision = "later", "{head}"


def upgrade():
    op.add_column("runs", Column("made_up", Integer))
    op.create_table("made_up", Column("id", Integer, primary_key=True))
"""


def _sql(statement):
    with closing(sqlite3.connect(DB)) as db, db:
        return db.execute(statement).fetchone()[0]


def _files():
    return {path: path.read_bytes() for path in DB.parent.iterdir()}


@pytest.fixture(params=["wal", "delete"])
def stored(request):
    add(db=DB, config=family_of("sm90").default(STUDY.problem.spec))
    _sql(f"PRAGMA journal_mode = {request.param}")


@pytest.fixture
def later_revision(stored, monkeypatch):
    """Today's schema gains a column and a table, so the stored database is of an older revision."""
    folder = Path(shutil.copytree(database.MIGRATIONS, "migrations")).absolute()
    (folder / "versions" / "later.py").write_text(LATER.format(head=database.REVISIONS[-1]))
    metadata = MetaData()
    for table in schema.metadata.sorted_tables:
        table.to_metadata(metadata)
    metadata.tables["runs"].append_column(Column("made_up", Integer))
    Table("made_up", metadata, Column("id", Integer, primary_key=True))
    monkeypatch.setattr(schema, "metadata", metadata)
    monkeypatch.setattr(database, "MIGRATIONS", folder)
    monkeypatch.setattr(database, "REVISIONS", (*database.REVISIONS, "later"))
    return metadata.tables


@pytest.mark.parametrize("writable", [True, False])
def test_an_older_database_is_read_as_it_is(tune, later_revision, monkeypatch, writable):
    if not writable:  # Modes do not bind root, so the question is answered here.
        access, folder = os.access, DB.parent.absolute()

        def read_only(path, mode):
            return access(path, mode) and not (mode & os.W_OK and Path(path).absolute().is_relative_to(folder))

        monkeypatch.setattr(os, "access", read_only)
    before = _files()
    assert {line: tune(f"{line} {DB}").status for line in READERS} == dict.fromkeys(READERS, 0)
    client = TestClient(make_app(DB), base_url="http://127.0.0.1")
    for route in ("/view/cards", "/api/best?hd=64&seq=4k", "/api/results", "/api/export"):
        assert client.get(route).status_code == 200
    assert len(fmhatune.results(DB)) == len(fmhatune.results("results.db")) == 1
    assert [row["made_up"] for row in Store(DB).rows(select(later_revision["runs"]))] == [None]
    assert Store(DB).rows(select(later_revision["made_up"])) == []
    assert _files() == before


def test_the_first_write_migrates_and_an_open_reader_follows(later_revision):
    reader = Store(DB)
    add(db=DB)
    assert _sql("SELECT version_num FROM alembic_version") == "later"
    _sql("UPDATE runs SET made_up = 7 RETURNING 1")
    assert [row["made_up"] for row in reader.rows(select(later_revision["runs"]))] == [7, 7]


@pytest.mark.usefixtures("stored")
def test_a_database_that_is_written_goes_to_wal(tune):
    add(db="other.db")
    assert tune(f"merge other.db --db {DB}").status == 0
    assert (_sql("PRAGMA journal_mode"), list(_files())) == ("wal", [DB])


def test_the_log_of_a_killed_search_is_read_and_left(tune):
    add(db="live.db")
    with closing(sqlite3.connect("live.db", isolation_level=None)) as writer:
        writer.execute("UPDATE results SET time_us = 5")
        DB.parent.mkdir()
        for suffix in ("", "-wal", "-shm"):
            shutil.copy(f"live.db{suffix}", f"{DB}{suffix}")
    before, index = _files(), Path(f"{DB}-shm")  # SQLite rebuilds the log's index, which holds no results.
    assert tune(f"query --json --db {DB}").json[0]["time_us"] == 5
    assert _files() | {index: b""} == before | {index: b""}
