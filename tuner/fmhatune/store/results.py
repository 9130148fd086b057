"""Writes and reads results."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, Float, Select, func, insert, literal_column, select, update
from sqlalchemy.dialects import sqlite

import fmhatune
from fmhatune.catalog.families import in_knob_order
from fmhatune.estimate.explanation import Explanation
from fmhatune.records import PeerResult, Resources, Result, Standing, Study, Timing, new_id
from fmhatune.store import problems, schema
from fmhatune.store.database import Database
from fmhatune.store.speeds import all_placed
from fmhatune.store.staleness import staleness
from fmhatune_kernels.problem import FIELDS, Problem

Filters = Mapping[str, Collection[Any]]
Race = Sequence[tuple[Result | PeerResult, Timing]]
_CONDITIONS = [field.name for field in fields(Study) if field.name != "problem"]  # of a study, beside its problem
STUDY_COLUMNS = [*problems.COLUMNS, *(schema.runs.c[name] for name in _CONDITIONS)]
_OUTCOME = ("status", "evidence", "time_us", "score_us", "estimated_tflops", "rel_error", "detail", "read_gb_per_s")
RANK = literal_column(schema.RANK_SQL, Float)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def _columns(study: Study) -> dict[str, Any]:
    return {**problems.to_columns(study.problem), **{name: getattr(study, name) for name in _CONDITIONS}}


def of_study(study: Study) -> Filters:
    return {name: [value] for name, value in _columns(study).items()}


def about(wanted: Collection[Problem]) -> Filters:
    """Filters that let these problems through, and few others. No problems means all."""
    return {name: {problem.value_of(name) for problem in wanted} for name in FIELDS} if wanted else {}


def from_row(kind: Any, row: Any, **given: Any) -> Any:
    return kind(**{field.name: row[field.name] for field in fields(kind) if field.name not in given}, **given)


def _outcome(result: Result) -> dict[str, Any]:
    standing = {field.name: getattr(result.standing, field.name, None) for field in fields(Standing)}
    outcome = {name: getattr(result, name) for name in _OUTCOME}
    return {"tflops": result.tflops, "updated_at": _now(), **outcome, **standing}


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
        # A user's own generator is not at hand when its results are read, so the row keeps the order of its knobs.
        config = json.dumps(dict(result.config), sort_keys=not run.study.family, separators=(",", ":"))
        row = {"id": result.id, "run_id": run.id, "created_at": _now(), "config": config}
        with self.database.transaction(write=True) as connection:
            _ensure_run(connection, run)
            connection.execute(insert(schema.results).values(**row, **_outcome(result), **asdict(result.resources)))
            _add_race(connection, run, "trial", race)
            if result.modelled:
                _add_explanation(connection, result, result.modelled)

    def add_explanation(self, result: Result, modelled: Explanation) -> None:
        """Keeps what the timing model says of a stored result, in place of anything that it said before."""
        with self.database.transaction(write=True) as connection:
            _add_explanation(connection, result, modelled)

    def add_final(self, run: Run, revised: Sequence[Result], peers: Sequence[PeerResult], race: Race) -> None:
        """Stores a race of the best, with the results that it changes."""
        with self.database.transaction(write=True) as connection:
            _ensure_run(connection, run)
            for result in revised:
                connection.execute(update(schema.results).filter_by(id=result.id).values(_outcome(result)))
            for peer in peers:
                row = peer.to_json()
                del row["gb_per_s"]
                low, high = row.pop("interval") or (None, None)
                row |= {"id": peer.id, "run_id": run.id, "speedup_low": low, "speedup_high": high}
                connection.execute(insert(schema.peers).values(row))
            _add_race(connection, run, "final", race)

    def results(self, filters: Filters | None = None) -> list[Result]:
        """The results as they are stored, oldest first. Trials have their raw readings: see `speeds`.

        `filters` gives the values allowed for a problem's fields and for columns of `runs`.
        """
        return self._read(_joined(filters or {}).order_by(schema.results.c.created_at))

    def history(self, study: Study) -> list[Result]:
        return self.results(of_study(study))

    def page(self, filters: Filters, offset: int, limit: int) -> tuple[int, list[Result]]:
        """How many results there are, and some of them, placed and oldest first."""
        query = _joined(filters)
        count = self.rows(query.with_only_columns(func.count().label("count")))
        some = query.order_by(schema.results.c.created_at, schema.results.c.id).offset(offset).limit(limit)
        return count[0]["count"] if count else 0, self.placed(self._read(some))

    def placed(self, results: Sequence[Result]) -> list[Result]:
        """The results, each on the scale of the best that is stored for its study."""
        timed = {result.study.problem for result in results if result.time_us}
        return all_placed(results, self.bests(about(timed)) if timed else [])

    def bests(self, filters: Filters) -> list[Result]:
        """Each study's best result that passed. The study that was run last comes last."""
        row, run = schema.results.c, schema.runs.c
        first = select(row.id).where(row.run_id == run.id).order_by(RANK).limit(1).correlate(schema.runs)
        firsts = select(first.scalar_subquery()).select_from(schema.runs).where(*conditions(filters)).correlate(None)
        best = select(row.id, row.run_id, RANK.label("rank")).where(row.id.in_(firsts), row.status == "ok").subquery()
        place = (
            func.row_number().over(partition_by=STUDY_COLUMNS, order_by=(best.c.rank, run.started_at)).label("place")
        )
        last = func.max(run.started_at).over(partition_by=STUDY_COLUMNS).label("last")
        ranked = select(best.c.id, place, last).join(schema.runs, run.id == best.c.run_id).subquery()
        query = _joined({}).join(ranked, ranked.c.id == row.id).where(ranked.c.place == 1).order_by(ranked.c.last)
        return self._read(query)

    def last_race(self, result: Result) -> tuple[Timing, dict[str, Timing]]:
        """A timed result's samples, and those of each peer in the same race, under its name and version."""
        row, run = schema.timings.c, schema.runs.c
        with self.database.transaction() as connection:
            mine = select(schema.timings).join(schema.runs).where(row.result_id == result.id)
            order = (row.stage != "final", run.started_at.desc())
            if (own := connection.execute(mine.order_by(*order)).mappings().first()) is None:
                return Timing([result.time_us or 0.0]), {}
            beside = select(schema.timings, schema.peers.c.name, run.torch_version, run.cudnn_version)
            tables = schema.timings.join(schema.peers).join(schema.runs, run.id == row.run_id)
            peers = connection.execute(beside.select_from(tables).where(row.race == own["race"])).mappings().all()
        named = {f"{p['name']} {p['cudnn_version']} in torch {p['torch_version']}": from_row(Timing, p) for p in peers}
        return from_row(Timing, own), named

    def rows(self, query: Select[Any]) -> Sequence[Any]:
        if not self.database.exists:
            return []
        with self.database.transaction() as connection:
            return connection.execute(query).mappings().all()

    def _read(self, query: Select[Any]) -> list[Result]:
        rows = self.rows(query)
        with self.database.decoding():
            studies = {run: study_of(row) for run, row in {row["run_id"]: row for row in rows}.items()}
            stale = {study: staleness(study) for study in set(studies.values())}
            return [result_of(row, study, stale[study]) for row in rows for study in [studies[row["run_id"]]]]


def conditions(filters: Filters) -> list[ColumnElement[bool]]:
    columns = ((problems.value_of(name), values) for name, values in filters.items())
    return [
        column.in_(values) | column.is_(None) if None in values else column.in_(values) for column, values in columns
    ]


def of_runs(filters: Filters) -> ColumnElement[bool]:
    """Selects results through the index of their runs. With the filters on a join, SQLite reads every result."""
    return schema.results.c.run_id.in_(select(schema.runs.c.id).where(*conditions(filters)).correlate(None))


def _joined(filters: Filters) -> Select[Any]:
    query = select(schema.results, *(column for column in schema.runs.c if column.name != "id"))
    query = query.select_from(schema.results.join(schema.runs))
    return query.where(of_runs(filters)) if filters else query


def study_of(row: Any) -> Study:
    study: Study = from_row(Study, row, problem=problems.from_columns(row))
    return study


def result_of(row: Any, study: Study, stale: str | None) -> Result:
    for name in ("time_us", "score_us", "low_us", "high_us"):
        if row[name] is not None and not (isinstance(row[name], float) and 0 < row[name] < math.inf):
            raise ValueError(f"its {name} is {row[name]!r}")
    config = dict(json.loads(row["config"]))
    parts = {
        "config": config if study.family else in_knob_order(study.arch, config),
        "resources": from_row(Resources, row),
        "standing": None if row["low_us"] is None else from_row(Standing, row),
    }
    result: Result = from_row(Result, row, study=study, stale=stale, raw_time_us=None, modelled=None, **parts)
    return result


def _ensure_run(connection: Connection, run: Run) -> None:
    row = {"id": run.id, "started_at": run.started_at, "seed": run.seed, **_columns(run.study), **run.versions}
    connection.execute(sqlite.insert(schema.runs).values(row).on_conflict_do_nothing())


def _add_explanation(connection: Connection, result: Result, modelled: Explanation) -> None:
    row = {"updated_at": _now(), "modelled": asdict(modelled)}
    statement = sqlite.insert(schema.explanations).values(id=result.id, **row)
    connection.execute(statement.on_conflict_do_update(["id"], set_=row))


def _add_race(connection: Connection, run: Run, stage: str, race: Race) -> None:
    shared = {"run_id": run.id, "race": new_id(), "stage": stage}
    for who, timing in race:
        owner = {"result_id" if isinstance(who, Result) else "peer_id": who.id}
        connection.execute(insert(schema.timings).values(id=new_id(), **shared, **owner, **asdict(timing)))
