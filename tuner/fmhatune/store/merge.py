"""Adds databases to one another. Rows have random ids, so merging twice adds nothing."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlalchemy import Table, func, select
from sqlalchemy.dialects.sqlite import insert

from fmhatune.errors import UsageError
from fmhatune.store import schema
from fmhatune.store.database import Database
from fmhatune.store.results import Store


def _rows(path: Path) -> dict[Table, list[dict[str, Any]]]:
    if not path.exists():
        raise UsageError(f"cannot merge {path}: there is no such file")
    source = Store(path)
    source.database.require_intact()
    if not source.results():
        return {}
    with source.database.transaction() as connection:
        tables = schema.metadata.sorted_tables
        return {table: [dict(row) for row in connection.execute(select(table)).mappings()] for table in tables}


def _upsert(table: Table) -> Any:
    """The statement that adds a table's rows.

    A result changes when a final race times it again, and an explanation when it is made again. The later state wins.
    """
    statement = insert(table)
    if "updated_at" not in table.c:
        return statement.on_conflict_do_nothing()
    theirs = statement.excluded
    return statement.on_conflict_do_update(["id"], set_=dict(theirs), where=theirs.updated_at > table.c.updated_at)


def copy_for_others(store: Store, target: Path, scrub: Callable[[str], str]) -> None:
    """Copies a database, even one in use, to a single new file in which `scrub` has rewritten every message."""
    with closing(sqlite3.connect(target, isolation_level=None)) as copy:
        with store.database.transaction() as connection:
            original: Any = connection.connection.driver_connection
            original.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")
        copy.create_function("scrub", 1, scrub)
        for table in (schema.results, schema.peers):
            copy.execute(f"UPDATE {table.name} SET detail = scrub(detail) WHERE detail IS NOT NULL")
        copy.execute("VACUUM")  # Or the old text would stay in free pages.


def merge(target: Path, sources: Sequence[Path]) -> int:
    """Adds all the sources to the target, or none of them. Returns how many results were new."""
    database = Database(target)
    contents = [_rows(source) for source in sources]
    count = select(func.count()).select_from(schema.results)
    with database.transaction(write=True) as connection:
        before = connection.execute(count).scalar_one()
        for content in contents:
            for table, rows in content.items():
                if rows:
                    connection.execute(_upsert(table), rows)
        return connection.execute(count).scalar_one() - before
