"""Results as flat rows, for spreadsheets and data frames."""

import csv
from collections.abc import Sequence
from typing import Any, TextIO

from fmhatune.records import Result

_ALWAYS = ("hd", "seq", "seq_k", "batch", "heads", "kv_heads", "dtype", "causal", "lse", "window", "softcap", "varlen")
_ALWAYS_TOO = (
    "arch",
    "gpu",
    "label",
    "timing",
    "status",
    "evidence",
    "tflops",
    "time_us",
    "estimated_tflops",
    "rel_error",
)


def flatten(results: Sequence[Result]) -> tuple[list[str], list[dict[str, Any]]]:
    """The column names, and a row for each result. Each knob is a column."""
    rows = []
    for result in results:
        row = result.to_json()
        nested = [row.pop(name) for name in ("problem", "config", "resources")]
        nested[0]["window"] = result.study.problem.words().get("window")
        final = row.pop("final") or {}
        rows.append({**nested[0], **row, **nested[1], **nested[2], "finalist": result.finalist, **final})
    return list(dict.fromkeys([*_ALWAYS, *_ALWAYS_TOO, *(name for row in rows for name in row)])), rows


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    starts_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value[:1] in ("\t", "\r"))
    return f"'{value}" if starts_formula else value


def write_csv(results: Sequence[Result], file: TextIO) -> None:
    names, rows = flatten(results)
    writer = csv.writer(file)
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(row.get(name)) for name in names] for row in rows)
