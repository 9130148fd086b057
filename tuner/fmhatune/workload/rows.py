"""Reads a workload: a CSV, JSON or JSON Lines file whose columns are the problem flags, with an optional weight.

A line that could be a problem is never added or left out in silence: it is refused, or a note says how it was read.
"""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fmhatune.errors import UsageError
from fmhatune.workload import summaries
from fmhatune.workload.cells import READERS, SIZES, column, is_value, read_cells, require_text
from fmhatune.workload.files import DELIMITERS, TITLE_LINES, looks_like_json, parse_json_lines, read_text

Note = Callable[[str], object]

MAX_ROWS = 10_000
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|#{2,})")


class Row(NamedTuple):
    place: str
    parts: dict[str, Any]
    weight: float


class _Record(NamedTuple):
    """A row as text, by column."""

    place: str
    cells: dict[str, str]

    @property
    def label(self) -> str:
        """The first cell of text, which names the row."""
        texts = (cell.strip().lower() for name, cell in self.cells.items() if name not in READERS)
        return next((text for text in texts if text and not is_value(text)), "")[:200]

    @property
    def is_only_text(self) -> bool:
        return not any(cell.strip() for name, cell in self.cells.items() if name in READERS)

    def values(self) -> dict[str, Any]:
        try:
            return read_cells(self.cells)
        except UsageError as error:
            raise UsageError(f"{self.place}: {error}") from None


def _refuse_repeats(place: str, names: list[str]) -> None:
    for name in READERS:
        if names.count(name) > 1:
            raise UsageError(f"{place}: the column {name} is there twice")


def _require_room(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise UsageError(f"{path} is over the limit of {MAX_ROWS:,} rows")


def _json_records(path: Path, text: str) -> list[_Record]:
    entries = parse_json_lines(path, text)
    if len(entries) == 1 and isinstance(entries[0], dict) and "problems" in entries[0]:
        if beside := [key for key in entries[0] if column(key) in READERS]:
            raise UsageError(f'{path} has {beside[0]} beside "problems": give it in each problem, or as a flag')
        entries = [entries[0]["problems"]]
    if len(entries) == 1 and isinstance(entries[0], list):
        entries = entries[0]
    _require_room(path, len(entries))
    records, columns = [], dict[str, list[_Record]]()
    for number, entry in enumerate(entries, 1):
        place = f"{path}, row {number}"
        if not isinstance(entry, dict):
            raise UsageError(f'{place}: a problem must be a JSON object, such as {{"hd": 64, "seq": 4096}}')
        _refuse_repeats(place, names := list(map(column, entry)))
        records.append(_Record(place, dict(zip(names, map(str, entry.values()), strict=True))))
        for name in names:
            columns.setdefault(name, []).append(records[-1])
    for name, having in columns.items():
        require_text(having[0].place, name, [record.cells[name] for record in having])
    if columns and not columns.keys() & READERS.keys():
        raise UsageError(f'{path} must hold a list of problems, such as [{{"hd": 64, "seq": 4096}}]')
    return records


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The line that names the most columns, and the delimiter with which it does."""

    def known(choice: tuple[int, str]) -> int:
        return sum(column(cell.strip(' "')) in READERS for cell in lines[choice[0]][:1000].split(choice[1]))

    filled = [number for number, line in enumerate(lines[:MAX_ROWS]) if line.strip()][:TITLE_LINES]
    best = max(((number, mark) for number in filled for mark in DELIMITERS), key=known, default=None)
    if best is None or not known(best):
        raise UsageError(f"{path} has no header row: name the columns, as in hd,seq,weight")
    return best


def _split(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each row from the line `start` on, but for blank ones."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{path}, row {start + reader.line_num}", cells
    except csv.Error as error:
        raise UsageError(f"{path}, row {start + reader.line_num}: {error}") from None


def _require_titles(path: Path, lines: Sequence[str], names: list[str], delimiter: str) -> None:
    """Refuses a line above the header that reads as a problem, as in a file that was sorted or holds two tables."""
    enough = min(2, sum(name in READERS for name in names))
    for number, line in enumerate(lines, 1):
        cells = [cell.strip(' "\n') for cell in line.split(delimiter)]
        values = [cell for name, cell in zip(names, cells, strict=False) if name in READERS and is_value(cell)]
        if len(values) >= enough and not line.startswith("#"):
            raise UsageError(f"{path}, row {number} looks like a problem, but the header is in row {len(lines) + 1}")


def _is_comment(place: str, cells: list[str], names: list[str], note: Note) -> bool:
    """Whether a row that starts with # is a comment. In a column of text it may be a name, such as `#1 chat`."""
    first = cells[0].strip()
    if not any(map(is_value, [first.lstrip("#") if names[0] in READERS else "", *cells[1:]])):
        return True
    if names[0] in READERS and _SPREADSHEET_ERROR.fullmatch(first):
        return False
    comment = names[0] in READERS or first.startswith("# ")
    note(f"{place} starts with #, and is {'left out as a comment' if comment else 'read as a problem of that name'}")
    return comment


def _require_whole_cells(place: str, cells: list[str], names: list[str], delimiter: str) -> None:
    """Refuses a row in which a value was split at the delimiter. The columns of an index come first, with no names."""
    first_named = next(at for at, name in enumerate(names) if name)
    for at, cell in enumerate(cells):
        if cell.strip() and at > first_named and not (at < len(names) and names[at]):
            raise UsageError(f"{place}: a cell has no column: is a value with {delimiter!r} in it not quoted?")
    for at, name in enumerate(names[:-1]):
        pair = delimiter.join(cells[at : at + 2])
        if name in SIZES and names[at + 1] != "id" and re.fullmatch(r"[0-9]{1,3},0[0-9]{2}", pair):
            raise UsageError(f"{place}: {pair} is two cells: write {name} with no thousands separator")


def _csv_records(path: Path, text: str, note: Note) -> list[_Record]:
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter = _find_header(path, lines)
    rows = _split(path, lines, start, delimiter)
    header_place, headings = next(rows)
    names = list(map(column, headings))
    if not READERS.keys() & names:
        raise UsageError(f"{header_place}: no column has a name that we know, such as hd, seq or weight")
    _refuse_repeats(header_place, names)
    _require_titles(path, lines[:start], names, delimiter)
    records, table = [], []
    for place, cells in rows:
        if list(map(column, cells)) == names or (cells[0].startswith("#") and _is_comment(place, cells, names, note)):
            continue
        _require_whole_cells(place, cells, names, delimiter)
        record = _Record(place, dict(zip(names, cells, strict=False)))
        if record.is_only_text and len(cells) < len(names):
            note(f"{place} holds only text, and is left out")
            continue
        records.append(record)
        table.append(cells)
        _require_room(path, len(records))
    for at, name in enumerate(names):
        require_text(header_place, name, [cells[at] for cells in table if at < len(cells)])
    while records and records[-1].is_only_text:  # A spreadsheet pads a footer with empty cells.
        note(f"{records.pop().place} holds only text, and is left out")
    return records


def _refuse_summaries(records: Sequence[_Record], values: Sequence[dict[str, Any]], note: Note) -> None:
    for record in records:
        if summaries.is_called_total(record.label):
            raise UsageError(
                f"{record.place} is a total ({record.label!r}): remove it, or rename it if it is a problem"
            )
    last = records[-1]
    if summaries.is_summary(last.label, values[-1], values[:-1]):
        raise UsageError(f"{last.place} sums up the rows above it: remove it, or move it to the top if it is a problem")
    if summaries.is_sum(values[-1], values[:-1]):
        note(f"{last.place} is read as a problem, though it is the sum of the rows above it")


def read_rows(path: Path, note: Note = warnings.warn) -> list[Row]:
    """The rows of a workload. `note` is told how each doubtful line was read."""
    text = read_text(path)
    records = _json_records(path, text) if looks_like_json(path, text) else _csv_records(path, text, note)
    if not records:
        raise UsageError(f"{path} holds no problem")
    values = [record.values() for record in records]
    _refuse_summaries(records, values, note)
    rows = []
    for record, parts in zip(records, values, strict=True):
        if record.is_only_text:
            note(f"{record.place} holds only text, and is read as the problem that the flags describe")
        weight = parts.pop("weight", 1.0)
        rows.append(Row(record.place, parts, weight))
    return rows
