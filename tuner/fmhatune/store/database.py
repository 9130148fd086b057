"""Opens a results database: refuses what is not one, reads it as it is, and creates or upgrades it to write."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from fmhatune.errors import UsageError
from fmhatune.host.paths import can_write_beside, followed
from fmhatune.store import schema

APPLICATION_ID = 0x464D4841  # "FMHA"
REVISIONS = ("0001", "0002", "0003", "0004")
MIGRATIONS = Path(__file__).with_name("migrations")
_BUSY_SECONDS = 60
_SMALLEST_PAGE = 512
# A file up to this size is checked whole when it is opened, which takes milliseconds. A larger one is checked before
# it is written or merged, and otherwise only in the pages that are read.
_QUICKLY_CHECKED_BYTES = 4 * 2**20


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _present_as_current(connection: Connection) -> None:
    """Covers each table of an older revision with a temporary view, in which the columns that it lacks are NULL."""
    ask = connection.exec_driver_sql
    for name, table in schema.metadata.tables.items():
        stored = set(ask("SELECT name FROM pragma_table_info(?, 'main')", (name,)).scalars())
        wanted = table.columns.keys()
        if stored.issuperset(wanted):
            continue
        columns = ", ".join(f'"{column}"' if column in stored else f'NULL AS "{column}"' for column in wanted)
        rows = f'rowid AS rowid, {columns} FROM main."{name}"' if stored else f"NULL AS rowid, {columns} WHERE 0"
        ask(f'CREATE TEMP VIEW "{name}" AS SELECT {rows}')


class Database:
    """A database file, which only a write creates, migrates or puts in WAL mode. No connection outlives its use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = followed(path)
        self.log = Path(f"{self._file}-wal")
        self._reader = create_engine("sqlite://", creator=partial(self._connect, write=False), poolclass=NullPool)
        self._writer = create_engine("sqlite://", creator=partial(self._connect, write=True), poolclass=NullPool)
        self._revision: str | None = None
        self._ready_to_write = False
        self._preparing = threading.Lock()
        if not path.exists():
            return
        if path.is_dir():
            raise UsageError(f"{path} is a folder, not a database")
        if not os.access(path, os.R_OK):
            raise UsageError(f"cannot read {path}: permission denied")
        if not path.is_file() or 0 < _size(path) < _SMALLEST_PAGE:
            raise UsageError(f"{path} is not a database")
        with self._transaction("BEGIN", write=False) as connection:
            self._revision = self._read_revision(connection)
            # SQLite notices missing pages, but reads the missing end of the last one as zeros.
            if _size(path) % connection.exec_driver_sql("PRAGMA page_size").scalar_one():
                raise UsageError(f"the database {path} is damaged: its end is cut off")
        if _size(path) <= _QUICKLY_CHECKED_BYTES:
            self.require_intact()

    @property
    def exists(self) -> bool:
        return self._revision is not None

    def _writable(self) -> bool:
        return can_write_beside(self._file) and (not self.path.exists() or os.access(self.path, os.W_OK))

    def require_writable(self) -> None:
        if not self._writable():
            raise UsageError(f"cannot write the database {self.path}: choose another with --db")

    def require_intact(self) -> None:
        """Checks every page of the file."""
        if self.exists:
            with self._transaction("BEGIN", write=False) as connection:
                finding = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
            if finding != "ok":
                raise UsageError(f"the database {self.path} is damaged: {finding.splitlines()[-1]}")

    def _reading_mode(self) -> str:
        """How to open the file so that it stays as it is, with nothing new beside it."""
        if _size(self.log):
            return "mode=ro"  # Any other connection would move the log into the file as it closes.
        if self._writable():
            return "mode=rw"  # A read-only connection could not remove the -wal and -shm files that it makes.
        # Those files cannot be made here, so SQLite must be told that nobody writes.
        return "mode=ro" if self.log.exists() else "immutable=1"

    def _connect(self, write: bool) -> sqlite3.Connection:
        address = f"file:{quote(os.fsencode(self._file))}?{'mode=rwc' if write else self._reading_mode()}"
        connection = sqlite3.connect(address, uri=True, timeout=_BUSY_SECONDS, isolation_level=None)
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA temp_store = MEMORY")
        return connection

    @contextmanager
    def _transaction(self, begin: str, write: bool) -> Iterator[Connection]:
        try:
            with (self._writer if write else self._reader).begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except DBAPIError as error:
            if getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_CORRUPT:
                raise UsageError(f"the database {self.path} is damaged: {error.orig}") from error
            raise UsageError(f"cannot use the database {self.path}: {error.orig}") from error
        except UnicodeDecodeError as error:  # SQLite's own message quotes the damaged bytes.
            raise UsageError(f"the database {self.path} is damaged: {error}") from error

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Wraps code that makes records of rows, so that a cell that holds nonsense becomes a `UsageError`."""
        try:
            yield
        except UsageError:
            raise
        except (ValueError, TypeError) as error:
            raise UsageError(f"the database {self.path} holds a damaged result: {error}") from error

    def _read_revision(self, connection: Connection) -> str | None:
        ask = connection.exec_driver_sql
        if not ask("SELECT count(*) FROM sqlite_master").scalar():
            return None
        if ask("PRAGMA application_id").scalar() != APPLICATION_ID:
            raise UsageError(f"{self.path} is not an fmhatune database")
        revision = ask("SELECT version_num FROM alembic_version").scalar()
        if revision not in REVISIONS:
            raise UsageError(f"{self.path} has schema {revision!r}, from a newer version of fmhatune: upgrade")
        return str(revision)

    def _use_wal(self) -> None:
        """Puts the file in WAL mode.

        The switch does not wait for a lock by itself, so tuners that start together try again.
        """
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                with self._transaction("PRAGMA journal_mode = WAL", write=True):
                    return
            except UsageError as error:
                if "locked" not in str(error.__cause__) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def _upgrade(self) -> None:
        from alembic import command, config

        with self._transaction("BEGIN IMMEDIATE", write=True) as connection:
            self._read_revision(connection)
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(settings, "head")
            connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
        self._revision = REVISIONS[-1]

    def _prepare_to_write(self) -> None:
        with self._preparing:
            if self._ready_to_write:
                return
            self.require_writable()
            self.require_intact()
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._use_wal()
            if self._revision != REVISIONS[-1]:
                self._upgrade()
            self._ready_to_write = True

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Connection]:
        """A connection that sees today's schema. It creates a missing database, so readers ask `exists` first."""
        if write or not self.exists:
            self._prepare_to_write()
        if write:
            with self._transaction("BEGIN IMMEDIATE", write=True) as connection:
                yield connection
            return
        with self.decoding(), self._transaction("BEGIN", write=False) as connection:
            if self._revision != REVISIONS[-1]:
                _present_as_current(connection)
            connection.exec_driver_sql("PRAGMA query_only = ON")
            yield connection
