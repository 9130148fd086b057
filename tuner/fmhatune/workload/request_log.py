"""Reads a server's log of requests: a CSV or JSON Lines file with the lengths of each prompt and output, in tokens.

A log may have millions of rows, so it is streamed, and each distinct cell is parsed once.
"""

import csv
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.workload import summaries
from fmhatune.workload.files import DELIMITERS, TITLE_LINES, looks_like_json, opened_as_text, parse_json_lines
from fmhatune.workload.rows import Note
from fmhatune_kernels.problem import MAX_LENGTH

# Headings without their case, spaces and underscores. The first of each is Azure's, and the second Mooncake's.
_HEADINGS = {
    "prompt": re.compile(r"(num)?(context|input|prompt|request|prefill)(tokens|length|len)|isl"),
    "output": re.compile(r"(num)?(generated|output|completion|response|decode)(tokens|length|len)|osl"),
}
_NEEDED = "name them as in ContextTokens,GeneratedTokens or input_length,output_length"
_MISSING = ("", "none", "null", "nan", "<na>", "na", "n/a")
_WHOLE = re.compile(r"\+?([0-9]{1,18})([.,]0+)?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,'\u2019\s])[0-9]{3}(\1[0-9]{3})*")
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+)?e\+?[0-9]{1,2}")

# These are plain tuples, since making a million named ones takes seconds.
Request = tuple[int, int]  # the lengths of a prompt and of its output
_Row = tuple[int, str, str, str]  # a row's number, its two lengths as they are written, and its first cell


def _is_heading(side: str, heading: str) -> bool:
    return bool(_HEADINGS[side].fullmatch(re.sub(r"[\W_]", "", heading.lower())))


def _columns(place: str, headings: Iterable[str]) -> list[int]:
    """Where the prompt's length and the output's are among the headings."""
    names, columns = list(headings), []
    for side in _HEADINGS:
        found = [at for at, heading in enumerate(names) if _is_heading(side, heading)]
        if not found:
            raise UsageError(f"{place}: no column has the {side}'s length: {_NEEDED}")
        if len(found) > 1:
            raise UsageError(f"{place}: both {names[found[0]]!r} and {names[found[1]]!r} could be the {side}'s length")
        columns += found
    return columns


def _tokens(cell: str, decimal_comma: bool) -> int | None:
    """A count of tokens, or None if it is missing. Counts are whole, so a mark before three digits groups thousands."""
    text = cell.strip().lower()
    if text in _MISSING:
        return None
    whole, grouped = _WHOLE.fullmatch(text), _GROUPED.fullmatch(text)
    if whole and grouped and (decimal_comma or grouped[1] == "."):
        raise ValueError(f"{cell!r} could be {whole[1]} or {whole[1]}000: write it with no separator")
    if grouped:
        count: float = int(text.replace(grouped[1], ""))
    elif whole:
        count = int(whole[1])
    else:
        count = float(text.replace(",", ".")) if _SCIENTIFIC.fullmatch(text) else -1
    if not 0 <= count <= MAX_LENGTH or count % 1:
        raise ValueError(f"a length is a whole number of tokens from 0 to {MAX_LENGTH}, not {cell[:40]!r}")
    return int(count)


def _json_values(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value with its row. From the first line that is not a whole object on, the file is parsed in one piece."""
    for number, line in enumerate(lines, 1):
        try:
            value = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            value = []
        if isinstance(value, list):
            values = parse_json_lines(path, "\n" * (number - 1) + line + "".join(lines))
            flat = (entry for each in values for entry in (each if isinstance(each, list) else [each]))
            yield from enumerate(flat, number)
        elif value is not None:
            yield number, value


def _json_rows(path: Path, lines: Iterator[str]) -> Iterator[_Row]:
    keys: list[str] = []
    for number, entry in _json_values(path, lines):
        if not isinstance(entry, dict):
            raise UsageError(f"{path}, row {number}: a request must be a JSON object with two lengths: {_NEEDED}")
        if not keys or keys[0] not in entry:
            keys = [list(entry)[at] for at in _columns(f"{path}, row {number}", entry)]
        yield number, str(entry[keys[0]]), str(entry.get(keys[1])), ""


def _find_header(path: Path, top: list[str]) -> tuple[int, str]:
    """The first line that names the most of the two columns, and the delimiter with which it does."""

    def sides_named(choice: tuple[int, str]) -> int:
        headings = top[choice[0]][:10_000].split(choice[1])
        return sum(any(_is_heading(side, heading) for heading in headings) for side in _HEADINGS)

    best = max(itertools.product(range(len(top)), DELIMITERS), key=sides_named, default=None)
    if best is None or not sides_named(best):
        raise UsageError(f"{path} has no header row with the lengths of prompts and outputs: {_NEEDED}")
    return best


def _csv_rows(path: Path, lines: Iterator[str], start: int, delimiter: str) -> Iterator[_Row]:
    """The rows after the header, which is the line `start`. Lines above it are titles, unless they hold requests."""
    titles = [line.split(delimiter) for line in itertools.islice(lines, start)]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    limit = csv.field_size_limit(MAX_LENGTH)  # A log may hold the text of each prompt.
    try:
        headings = next(reader)
        prompt, output = _columns(f"{path}, row {start + 1}", headings)
        width = max(prompt, output) + 1
        for number, cells in enumerate(titles, 1):
            if len(cells) >= width and all(cells[at].strip(' "\r\n').isdigit() for at in (prompt, output)):
                raise UsageError(f"{path}, row {number} looks like a request, but the header is in row {start + 1}")
        for cells in reader:
            number = start + reader.line_num
            if len(cells) > len(headings) and "".join(cells[len(headings) :]).strip():
                raise UsageError(
                    f"{path}, row {number}: a cell has no column: is a value with {delimiter!r} not quoted?"
                )
            if len(cells) < width:
                cells += [""] * width
            if cells[prompt] != headings[prompt] and (cells[prompt].isdigit() or "".join(cells).strip()):
                yield number, cells[prompt], cells[output], cells[0]
    except csv.Error as error:
        raise UsageError(f"{path}, row {start + reader.line_num}: {error}") from None
    finally:
        csv.field_size_limit(limit)


def _is_total(label: str, last: Request, requests: Counter[Request]) -> bool:
    """Whether the last row adds up the others. It would be the heaviest request of all."""
    sums = (sum(each[side] * count for each, count in requests.items()) - last[side] for side in (0, 1))
    return summaries.is_called_total(label.strip().lower()) or (requests.total() > 2 and tuple(sums) == last)


def _count(path: Path, rows: Iterator[_Row], decimal_comma: bool, note: Note) -> Counter[Request]:
    tokens = functools.cache(functools.partial(_tokens, decimal_comma=decimal_comma))
    found: list[Request] = []
    left_out, last_number, last_label = [], 0, ""
    for number, prompt_cell, output_cell, label in rows:
        try:
            prompt, output = tokens(prompt_cell), tokens(output_cell)
        except ValueError as error:
            if prompt_cell.strip() and output_cell.strip() and not label.startswith("#"):  # not a footer or a comment
                raise UsageError(f"{path}, row {number}: {error}") from None
            prompt = output = None
        if prompt and output is not None:
            found.append((prompt, output))
            last_number, last_label = number, label
        else:
            left_out.append(number)
    if not (requests := Counter(found)):
        raise UsageError(f"{path} holds no request")
    if _is_total(last_label, found[-1], requests):
        raise UsageError(f"{path}, row {last_number} is a total: remove it, or move it to the top if it is a request")
    if left_out:
        note(f"{path}: left out {len(left_out):,} row(s) with no prompt or a missing length, from row {left_out[0]} on")
    return requests


def read_requests(path: Path, note: Note) -> Counter[Request]:
    """How often each pair of lengths occurs in the log. `note` is told of the rows that were left out."""
    with opened_as_text(path) as file:
        top = list(itertools.islice(file, TITLE_LINES))
        lines = itertools.chain(top, file)
        if looks_like_json(path, "".join(top)):
            return _count(path, _json_rows(path, lines), False, note)
        start, delimiter = _find_header(path, top)
        return _count(path, _csv_rows(path, lines, start, delimiter), delimiter != ",", note)
