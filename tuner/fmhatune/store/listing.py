"""Reads many results study by study, and leaves the filtering and ranking to SQLite."""

import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Text, bindparam, case, cast, func, select

from fmhatune.errors import UsageError
from fmhatune.records import Result, Study, config_key
from fmhatune.store import schema
from fmhatune.store.results import STUDY_COLUMNS, Filters, Store, about, conditions, result_of, study_of
from fmhatune.store.speeds import placed
from fmhatune.store.staleness import staleness
from fmhatune_kernels.problem import Problem

Knobs = Mapping[str, Collection[str]]

_row, _run = schema.results.c, schema.runs.c
# The parameter `runs` is a JSON list of ids, so it may be of any length.
_OF_RUNS = _row.run_id.in_(select(func.json_each(bindparam("runs")).table_valued("value").c.value))
# The two parts of `Result.rank`.
_RANK = (
    case((_row.status != "ok", 3), (_row.time_us.is_(None), 2), (_row.low_us.is_(None), 1), else_=0),
    case(
        (_row.status != "ok", 0),
        (_row.time_us.is_(None), -func.coalesce(_row.estimated_tflops, 0)),
        (_row.low_us.is_(None), func.coalesce(_row.score_us, _row.time_us)),
        else_=_row.time_us,
    ),
)


class Passed(NamedTuple):
    """The figures of a result that passed. `key` is its `config_key`, and `tied` is None but for a finalist."""

    key: str
    time_us: float | None
    score_us: float | None
    estimated_tflops: float | None
    tied: bool | None


def _runs_by_study(
    connection: Connection, wanted: Sequence[ColumnElement[bool]], in_any_run: ColumnElement[bool] | None = None
) -> dict[Study, str]:
    query = select(*STUDY_COLUMNS, func.json_group_array(_run.id).label("runs")).where(*wanted).group_by(*STUDY_COLUMNS)
    query = query if in_any_run is None else query.having(func.max(in_any_run))
    return {study_of(row): row["runs"] for row in connection.execute(query).mappings()}


def _has_knob(name: str, values: Collection[str]) -> ColumnElement[bool]:
    """The condition that a knob has one of the `values`, which are as typed.

    SQLite would turn true and false into 1 and 0.
    """
    path = f"$.{json.dumps(name)}"
    as_text = cast(func.json_extract(_row.config, path), Text)
    return case({"true": "true", "false": "false"}, value=func.json_type(_row.config, path), else_=as_text).in_(values)


def _require_known(connection: Connection, knobs: Knobs, runs: Sequence[ColumnElement[bool]]) -> None:
    configs = select(_row.config).where(_row.run_id.in_(select(_run.id).where(*runs))).limit(1)
    names = func.json_each(_row.config).table_valued("key")
    for name in sorted(knobs):
        if connection.scalar(configs.where(select(names.c.key).where(names.c.key == name).exists())):
            continue
        if example := connection.scalar(configs):
            raise UsageError(f"unknown knob {name!r}: the knobs are {', '.join(json.loads(example))}")


def _studies_in_order(
    connection: Connection, runs: Mapping[Study, str], wanted: Sequence[ColumnElement[bool]]
) -> Iterator[Study]:
    """Sorts studies by problem and architecture, and then with the latest first result first."""
    first_result = select(func.min(_row.created_at)).where(_OF_RUNS, *wanted)
    places = {study: (study.problem.order, study.arch) for study in runs}
    for _, group in itertools.groupby(sorted(runs, key=places.__getitem__), places.__getitem__):
        studies = list(group)
        if len(studies) > 1:
            studies.sort(key=lambda study: str(connection.scalar(first_result, {"runs": runs[study]})), reverse=True)
        yield from studies


def _placed_time(best: Result) -> ColumnElement[Any]:
    """What `speeds.placed` gives a timed row as its time."""
    scored = best.time_us * (_row.score_us / best.score_us) if best.time_us and best.score_us else None
    trial = func.max(func.coalesce(scored, _row.time_us), best.time_us)
    return case((_row.low_us.is_not(None), _row.time_us), else_=trial)


def _fastest(
    connection: Connection, study: Study, runs: str, wanted: Sequence[ColumnElement[bool]], limit: int | None
) -> list[Result]:
    """The first of a study's wanted results, placed, in the order of `speeds.by_speed`."""
    every, stale = select(schema.results).where(_OF_RUNS), staleness(study)

    def read(query: Select[Any]) -> list[Result]:
        return [result_of(row, study, stale) for row in connection.execute(query, {"runs": runs}).mappings()]

    (best,) = read(every.order_by(*_RANK, _row.created_at).limit(1))
    if limit == 1 and not wanted:
        return [placed(best, best)]
    in_order = every.where(*wanted).order_by(_placed_time(best).nulls_last(), *_RANK, _row.created_at)
    return [placed(result, best) for result in read(in_order.limit(limit))]


def listed(
    store: Store,
    filters: Filters,
    *,
    problems: Collection[Problem] = (),
    gpu: str | None = None,
    status: str | None = None,
    knobs: Knobs | None = None,
    limit: int | None = None,
) -> list[Result]:
    """The first `limit` results that match, in the order of `choose.in_order`. `gpu` is a part of a card's name."""
    if not store.database.exists:
        return []
    of_runs = conditions({**filters, **about(problems)})
    if gpu:
        of_runs.append(func.instr(func.lower(_run.gpu), gpu.lower()) > 0)
    wanted = [_has_knob(name, values) for name, values in (knobs or {}).items()]
    if status:
        wanted.append(_row.status == status)
    found: list[Result] = []
    with store.database.transaction() as connection:
        _require_known(connection, knobs or {}, of_runs)
        has_one = select(_row.id).where(_row.run_id == _run.id, *wanted).exists()
        runs = _runs_by_study(connection, of_runs, has_one)
        runs = {study: ids for study, ids in runs.items() if not problems or study.problem in problems}
        for study in _studies_in_order(connection, runs, wanted):
            room = None if limit is None else min(limit - len(found), 2**62)
            found += _fastest(connection, study, runs[study], wanted, room)
            if len(found) == limit:
                break
    return found


def passed(store: Store, studies: Collection[Study]) -> dict[Study, list[Passed]]:
    """Each study's results that passed, the best last. This is many times quicker than reading whole results."""
    tied = case((_row.low_us.is_not(None), _row.tied))
    figures = select(_row.config, _row.time_us, _row.score_us, _row.estimated_tflops, tied)
    query = figures.where(_OF_RUNS, _row.status == "ok").order_by(*(part.desc() for part in _RANK), _row.created_at)

    @cache
    def key_of(stored: str) -> str:
        return config_key(json.loads(stored))

    def read(rows: Sequence[Any]) -> list[Passed]:
        return [Passed(key_of(config), *rest) for config, *rest in rows]

    with store.database.transaction() as connection:
        runs = _runs_by_study(connection, conditions(about([study.problem for study in studies])))
        return {study: read(connection.execute(query, {"runs": runs[study]}).all()) for study in studies}
