"""How a problem is stored in `runs`, as its declaration says.

A field of the first schema has a column. The later fields that are set share `features`, as one JSON object with sorted
keys. So a new feature needs no migration, and the rows of a problem without it stay equal.
"""

import json
from typing import Any

from sqlalchemy import ColumnElement, func, literal

from fmhatune.store import schema
from fmhatune_kernels.problem import FIELDS, Problem

COLUMNS = [schema.runs.c[name] for name in (*schema.PROBLEM_COLUMNS, "features")]


def to_columns(problem: Problem) -> dict[str, Any]:
    later = {name: value for name, value in problem.to_json().items() if FIELDS[name].later}
    features = json.dumps(later, sort_keys=True, separators=(",", ":")) if later else None
    return {**{name: getattr(problem, name) for name in schema.PROBLEM_COLUMNS}, "features": features}


def from_columns(row: Any) -> Problem:
    later = dict(json.loads(row["features"] or "{}"))
    if unknown := sorted(later.keys() - FIELDS.keys()):
        raise ValueError(f"its problem has {unknown[0]!r}, which may be from a newer fmhatune")
    return Problem(**{name: row[name] for name in schema.PROBLEM_COLUMNS}, **later)


def value_of(name: str) -> ColumnElement[Any]:
    """A column of `runs`, or for a later field what `Problem.value_of` gives."""
    if name in schema.runs.c:
        return schema.runs.c[name]
    declared = FIELDS[name]
    unset = value_of(declared.follows) if declared.follows else literal(declared.default)
    return func.coalesce(func.json_extract(schema.runs.c.features, f"$.{name}"), unset)
