"""A CSV or JSON file whose columns are the problem flags, with an optional weight."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fmhatune import parsing
from fmhatune.errors import UsageError
from fmhatune.workload.files import parse_json, read_text

MAX_ROWS = 10_000
_DELIMITERS = ",;\t|"
_TITLE_LINES = 50
_TRUTH = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
# Any other unknown column may be a misspelt flag.
_REMARKS = ("name", "id", "note", "notes", "comment", "comments", "remark", "remarks", "description")
_NOTHING = ("", "none", "null")


class Row(NamedTuple):
    place: str
    parts: dict[str, Any]
    weight: float


def _size(name: str, text: str) -> int:
    # A comma here is more likely a thousands separator than a list.
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}( ?k|\.0)?", text):
        raise UsageError(f"{name} takes one size of 1 or more, such as 4096 or 4k, not {text!r}")
    return parsing.sizes(name, text.removesuffix(".0").replace(" ", ""))[0]


def _truth(name: str, text: str) -> bool:
    if text not in _TRUTH:
        raise UsageError(f"{name} takes true or false, not {text!r}")
    return _TRUTH[text]


def _amount(name: str, text: str) -> float:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        raise UsageError(f"{name} {text!r} could be a fraction or thousands: write it with no comma")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e100:
        raise UsageError(f"{name} takes a number of 0 or more, not {text!r}")
    return value


_READERS: dict[str, Callable[[str, str], Any]] = {
    **dict.fromkeys(("hd", "seq", "seq_k", "batch", "heads", "kv_heads"), _size),
    "dtype": lambda _, text: _DTYPES.get(text.removeprefix("torch."), text),
    **dict.fromkeys(("causal", "lse", "varlen"), _truth),
    "window": parsing.window,
    **dict.fromkeys(("softcap", "weight"), _amount),
}


def _column(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lstrip("-").lower())


def _check_columns(place: str, names: list[str]) -> None:
    for name in filter(None, names):
        if name not in (*_READERS, *_REMARKS):
            raise UsageError(f"{place}: unknown column {name[:60]!r}: the columns are {', '.join(_READERS)}")
        if names.count(name) > 1:
            raise UsageError(f"{place}: the column {name} is there twice")


def _row(place: str, cells: Mapping[str, str]) -> Row:
    texts = {name: text.strip().lower() for name, text in cells.items() if name not in _REMARKS}
    try:
        parts = {name: _READERS[name](name, text) for name, text in texts.items() if text not in _NOTHING}
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    return Row(place, parts, parts.pop("weight", 1.0))


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    entries = parse_json(path, text)
    if isinstance(entries, dict):
        entries = entries.get("problems", [entries])
    if not isinstance(entries, list):
        raise UsageError(f'{path} must hold a list of problems, such as [{{"hd": 64, "seq": 4096}}]')
    for number, entry in enumerate(entries, 1):
        place = f"{path}, row {number}"
        if not isinstance(entry, dict):
            raise UsageError(f"{place}: a problem must be a JSON object")
        _check_columns(place, names := [_column(key) or "_" for key in entry])
        yield _row(place, dict(zip(names, map(str, entry.values()), strict=True)))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The line that names the most columns, and the delimiter with which it does."""

    def known(choice: tuple[int, str]) -> int:
        return sum(_column(cell.strip(' "')) in _READERS for cell in lines[choice[0]][:1000].split(choice[1]))

    filled = [number for number, line in enumerate(lines[:MAX_ROWS]) if line.strip()][:_TITLE_LINES]
    best = max(((number, mark) for number in filled for mark in _DELIMITERS), key=known, default=None)
    if best is None or not known(best):
        raise UsageError(f"{path} has no header row: name the columns, as in hd,seq,weight")
    return best


def _csv_rows(path: Path, text: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter = _find_header(path, lines)
    reader, names = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True), None
    try:
        for cells in reader:
            place = f"{path}, row {start + reader.line_num}"
            if names is None:
                _check_columns(place, names := [_column(cell) for cell in cells])
            elif "".join(cells).strip() and not cells[0].startswith("#") and list(map(_column, cells)) != names:
                if any(cell.strip() for at, cell in enumerate(cells) if at >= len(names) or not names[at]):
                    raise UsageError(f"{place}: a cell has no column: is a value with {delimiter!r} in it not quoted?")
                yield _row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name})
    except csv.Error as error:
        raise UsageError(f"{path}, row {start + reader.line_num}: {error}") from None


def read_rows(path: Path) -> list[Row]:
    text, rows = read_text(path), []
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*(\[\s*[{\]]|\{\s*")', text)
    for row in (_json_rows if is_json else _csv_rows)(path, text):
        rows.append(row)
        if len(rows) > MAX_ROWS:
            raise UsageError(f"{path} is over the limit of {MAX_ROWS:,} rows")
    if not rows:
        raise UsageError(f"{path} holds no problem")
    return rows
