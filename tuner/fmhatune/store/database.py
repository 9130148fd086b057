"""Opens a results database: refuses what is not one, creates or upgrades it, and shares it between processes."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from fmhatune.errors import UsageError
from fmhatune.paths import can_write_beside, is_sqlite

APPLICATION_ID = 0x464D4841  # "FMHA"
REVISIONS = ("0001",)
_BUSY_SECONDS = 60


class Database:
    """Nothing is created before the first write, and no connection outlives its transaction."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)
        if path.is_dir():
            raise UsageError(f"{path} is a folder, not a database")
        if path.exists() and not os.access(path, os.R_OK):
            raise UsageError(f"cannot read {path}: permission denied")
        if path.exists() and not (path.is_file() and (is_sqlite(path) or not path.stat().st_size)):
            raise UsageError(f"{path} is not a database")
        self._revision = None
        if path.exists():
            with self._transaction("BEGIN") as connection:
                self._revision = self._read_revision(connection)

    @property
    def exists(self) -> bool:
        return self._revision is not None

    def _writable(self) -> bool:
        return can_write_beside(self.path) and (not self.path.exists() or os.access(self.path, os.W_OK))

    def require_writable(self) -> None:
        if not self._writable():
            raise UsageError(f"cannot write the database {self.path}: choose another with --db")

    def _connect(self) -> sqlite3.Connection:
        # A reader of a WAL database needs to make files beside it, unless it promises that there is no writer.
        mode = "mode=rwc" if self._writable() else "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
        address = f"file:{quote(os.fsencode(self.path.absolute()))}?{mode}"
        connection = sqlite3.connect(address, uri=True, timeout=_BUSY_SECONDS, isolation_level=None)
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except DBAPIError as error:
            raise UsageError(f"cannot use the database {self.path}: {error.orig}") from error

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
        """The switch does not wait for a lock by itself, so tuners that start together try again."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                with self._transaction("PRAGMA journal_mode = WAL"):
                    return
            except UsageError as error:
                if "locked" not in str(error.__cause__) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def _upgrade(self) -> None:
        from alembic import command, config

        self.require_writable()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._use_wal()
        with self._transaction("BEGIN IMMEDIATE") as connection:
            self._read_revision(connection)
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(settings, "head")
            connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
        self._revision = REVISIONS[-1]

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Connection]:
        if self._revision != REVISIONS[-1]:
            self._upgrade()
        with self._transaction("BEGIN IMMEDIATE" if write else "BEGIN") as connection:
            yield connection
