"""Writes and reads results."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, insert, select, update
from sqlalchemy.dialects import sqlite

import fmhatune
from fmhatune.errors import UsageError
from fmhatune.records import PeerResult, Resources, Result, Study, Timing, config_key, new_id
from fmhatune.store import schema
from fmhatune.store.database import Database
from fmhatune_kernels.problem import Problem

Filters = Mapping[str, Collection[Any]]
Race = Sequence[tuple[Result | PeerResult, Timing]]
_OUTCOME = ("status", "evidence", "time_us", "score_us", "finalist", "estimated_tflops", "rel_error", "detail")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def _columns(study: Study) -> dict[str, Any]:
    columns = asdict(study)
    return {**columns.pop("problem"), **columns}


def _from_row(kind: Any, row: Any, **given: Any) -> Any:
    return kind(**{field.name: row[field.name] for field in fields(kind) if field.name not in given}, **given)


def _outcome(result: Result) -> dict[str, Any]:
    return {"tflops": result.tflops, "updated_at": _now(), **{name: getattr(result, name) for name in _OUTCOME}}


@dataclass(frozen=True)
class Run:
    """One search of one problem. It is stored with its first result."""

    study: Study
    seed: int
    versions: Mapping[str, str]
    id: str
    started_at: str

    @classmethod
    def start(cls, study: Study, seed: int = 0, versions: Mapping[str, str] | None = None) -> "Run":
        return cls(study, seed, {"fmhatune_version": fmhatune.__version__, **(versions or {})}, new_id(), _now())


class Store:
    def __init__(self, path: Path | str) -> None:
        self.database = Database(Path(path))

    def add(self, run: Run, result: Result, race: Race = ()) -> None:
        row = {"id": result.id, "run_id": run.id, "created_at": _now(), "config": config_key(result.config)}
        with self.database.transaction(write=True) as connection:
            _ensure_run(connection, run)
            connection.execute(insert(schema.results).values(**row, **_outcome(result), **asdict(result.resources)))
            _add_race(connection, run, "trial", race)

    def add_final(self, run: Run, revised: Sequence[Result], peers: Sequence[PeerResult], race: Race) -> None:
        """Stores a race of the best, with the results that it changes."""
        with self.database.transaction(write=True) as connection:
            _ensure_run(connection, run)
            for result in revised:
                connection.execute(update(schema.results).filter_by(id=result.id).values(_outcome(result)))
            for peer in peers:
                row = peer.to_json()
                low, high = row.pop("interval") or (None, None)
                row |= {"id": peer.id, "run_id": run.id, "speedup_low": low, "speedup_high": high}
                connection.execute(insert(schema.peers).values(row))
            _add_race(connection, run, "final", race)

    def results(self, filters: Filters | None = None) -> list[Result]:
        """Oldest first. `filters` gives the values allowed for columns of `runs`."""
        return self._select([schema.runs.c[name].in_(values) for name, values in (filters or {}).items()])

    def history(self, study: Study) -> list[Result]:
        return self._select([schema.runs.c[name].is_(value) for name, value in _columns(study).items()])

    def _select(self, conditions: Sequence[ColumnElement[bool]]) -> list[Result]:
        if not self.database.exists:
            return []
        about_the_run = (column for column in schema.runs.c if column.name != "id")
        query = select(schema.results, *about_the_run).join(schema.runs).where(*conditions)
        with self.database.transaction() as connection:
            rows = connection.execute(query.order_by(schema.results.c.created_at)).mappings().all()
        try:
            return [_result(row) for row in rows]
        except (ValueError, TypeError) as error:
            raise UsageError(f"the database {self.database.path} holds a damaged result: {error}") from error


def _result(row: Any) -> Result:
    study = _from_row(Study, row, problem=_from_row(Problem, row))
    config, resources = dict(json.loads(row["config"])), _from_row(Resources, row)
    result: Result = _from_row(Result, row, study=study, config=config, resources=resources)
    return result


def _ensure_run(connection: Connection, run: Run) -> None:
    row = {"id": run.id, "started_at": run.started_at, "seed": run.seed, **_columns(run.study), **run.versions}
    connection.execute(sqlite.insert(schema.runs).values(row).on_conflict_do_nothing())


def _add_race(connection: Connection, run: Run, stage: str, race: Race) -> None:
    shared = {"run_id": run.id, "race": new_id(), "stage": stage}
    for who, timing in race:
        owner = {"result_id" if isinstance(who, Result) else "peer_id": who.id}
        connection.execute(insert(schema.timings).values(id=new_id(), **shared, **owner, **asdict(timing)))
