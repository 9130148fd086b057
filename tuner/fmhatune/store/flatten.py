"""Results as flat rows, for spreadsheets and data frames."""

import csv
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, TextIO

from fmhatune.records import Resources, Result, Standing
from fmhatune_kernels.problem import FIELDS, Problem

_ALWAYS = (
    "arch",
    "gpu",
    "label",
    "timing",
    "status",
    "evidence",
    "tflops",
    "gb_per_s",
    "time_us",
    "raw_tflops",
    "raw_time_us",
    "estimated_tflops",
    "rel_error",
)
_TAKEN = {*FIELDS, *_ALWAYS, "finalist", *(field.name for kind in (Resources, Standing) for field in fields(kind))}


def _cell(problem: Problem, name: str) -> Any:
    """A field's value. A pair is text, as it is typed."""
    value = problem.value_of(name)
    return ",".join(map(str, value)) if isinstance(value, tuple) else value


def flatten(results: Sequence[Result]) -> tuple[list[str], list[dict[str, Any]]]:
    """The column names, and a row for each result. Each knob is a column, as is each later field that is in use.

    A knob that shares its name with another column, such as `heads`, has `knob_` before it.
    """
    problems = {result.study.problem for result in results}
    in_use = {name for problem in problems for name in problem.to_json()}
    problem_columns = [name for name, declared in FIELDS.items() if not declared.later or name in in_use]
    rows = []
    for result in results:
        row = result.to_json()
        _, config, resources, final = map(row.pop, ("problem", "config", "resources", "final"))
        problem = {name: _cell(result.study.problem, name) for name in problem_columns}
        knobs = {f"knob_{name}" if name in _TAKEN or name in row else name: value for name, value in config.items()}
        rows.append({**problem, **row, **knobs, **resources, "finalist": result.finalist, **(final or {})})
    return list(dict.fromkeys([*problem_columns, *_ALWAYS, *(name for row in rows for name in row)])), rows


def _inert(value: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    starts_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value[:1] in ("\t", "\r"))
    return f"'{value}" if starts_formula else value


def write_csv(results: Sequence[Result], file: TextIO) -> None:
    names, rows = flatten(results)
    writer = csv.writer(file)
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(row.get(name)) for name in names] for row in rows)
