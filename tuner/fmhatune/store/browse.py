"""What the views read beside results: the studies, the peers and the raw samples."""

from collections.abc import Collection
from pathlib import Path

from sqlalchemy import func, literal_column, select, text

from fmhatune.records import PeerResult, Study, Timing
from fmhatune.store import schema
from fmhatune.store.results import Store, from_row, study_of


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
