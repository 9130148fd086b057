"""What the views read: the studies and their variants, the peers, the raw samples and the explanations."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import func, literal_column, select, text

from fmhatune.estimate.explanation import Explanation
from fmhatune.records import PeerResult, Result, Study, Timing
from fmhatune.store import schema
from fmhatune.store.results import RANK, Store, from_row, of_runs, of_study, result_of, study_of
from fmhatune.store.speeds import by_speed, placed
from fmhatune.store.staleness import staleness
from fmhatune_kernels.family import generator_of


class Tried(NamedTuple):
    """A variant's result, with when it was first tried and when its figures last changed. Times are in ISO 8601."""

    result: Result
    first_at: str
    last_at: str


def stamp(store: Store) -> str:
    """Text that changes whenever the database does.

    A merge may change rows and add none, so the files' times count too.
    """
    last = [select(func.max(text("rowid"))).select_from(each) for each in (schema.results, schema.timings)]
    rows = store.rows(select(last[0].label("result"), last[1].label("timing")))
    return f"{list(map(dict, rows))} {_written(store.database.path)} {_written(store.database.log)}"


def _written(path: Path) -> int:
    try:
        state = path.stat()
    except OSError:
        return 0
    return state.st_mtime_ns if state.st_size else 0


def studies(store: Store) -> list[Study]:
    """Every study, with the one that was run last first."""
    rows = store.rows(select(schema.runs).order_by(schema.runs.c.started_at.desc()))
    with store.database.decoding():
        return list(dict.fromkeys(map(study_of, rows)))


def generators(store: Store) -> dict[str, str]:
    """For each source hash, the name of the family that has it."""
    row, run = schema.results.c, schema.runs.c
    config = select(row.config).where(row.run_id == run.id).limit(1).scalar_subquery().label("config")
    rows = store.rows(select(run.source_hash, func.max(config).label("config")).group_by(run.source_hash))
    with store.database.decoding():
        return {each["source_hash"]: generator_of(dict(json.loads(each["config"] or "{}"))) for each in rows}


def variants(store: Store, studies: Collection[Study]) -> list[Tried]:
    """The variants of studies that competed, placed: the winner first, then by speed, and the failures last.

    After a merge a variant may be there twice. It counts once, as its better result.
    """
    found = []
    for study in studies:
        # SQLite takes a group's other columns from the row that has its minimum.
        query = select(schema.results, func.min(RANK)).where(of_runs(of_study(study)))
        rows = store.rows(query.group_by(schema.results.c.config).order_by(schema.results.c.created_at))
        with store.database.decoding():
            stale = staleness(study)
            tried = [Tried(result_of(row, study, stale), row["created_at"], row["updated_at"]) for row in rows]
        best = min((each.result for each in tried), key=lambda result: result.rank, default=None)
        found += [each._replace(result=placed(each.result, best)) for each in tried]
    winner = min(found, key=lambda each: each.result.rank, default=None)
    return sorted(found, key=lambda each: (each is not winner, by_speed(each.result)))


def explanations(store: Store, results: Collection[str]) -> dict[str, Explanation]:
    """What the timing model has said of each result, by its id."""
    rows = store.rows(select(schema.explanations).where(schema.explanations.c.id.in_(results)))
    with store.database.decoding():
        return {row["id"]: Explanation.from_dict(row["modelled"]) for row in rows}


def peers(store: Store) -> dict[Study, list[PeerResult]]:
    """The peers in each study's last final race."""
    run = schema.runs.c
    query = select(schema.peers, *(column for column in run if column.name != "id")).join(schema.runs)
    by_run: dict[tuple[Study, str], list[PeerResult]] = {}
    for row in store.rows(query.order_by(run.started_at)):
        study, interval = study_of(row), row["speedup_low"] and (row["speedup_low"], row["speedup_high"])
        peer = from_row(PeerResult, row, problem=study.problem, interval=interval)
        by_run.setdefault((study, row["run_id"]), []).append(peer)
    return {study: found for (study, _), found in by_run.items()}


def own_timings(store: Store, results: Collection[str]) -> dict[str, Timing]:
    """Each result's samples by its id: from its last final race, or else from its own trial."""
    row, run = schema.timings.c, schema.runs.c
    query = select(schema.timings).join(schema.runs).where(row.result_id.in_(results))
    found: dict[str, Timing] = {}
    # A result races again as the leader, but its own trial was stored first.
    for each in store.rows(query.order_by(run.started_at, literal_column("timings.rowid"))):
        if each["stage"] == "final" or each["result_id"] not in found:
            found[each["result_id"]] = from_row(Timing, each)
    return found
