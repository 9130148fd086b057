"""Reads a user's file as text, however it was saved."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from fmhatune.errors import UsageError

MAX_BYTES = 10 * 10**6
DELIMITERS = ",;\t|"
TITLE_LINES = 50  # A header is looked for among so many lines.
_NOT_TEXT = "is not text in UTF-8, or in UTF-16 with a byte order mark"
_FILLED = re.compile(r"[^\s\ufeff]")


@contextmanager
def opened_as_text(path: Path) -> Iterator[TextIO]:
    """The file as text in UTF-8, or in UTF-16 if it has that byte order mark. Line ends are left as they are."""
    try:
        with path.open("rb") as file:
            start = file.peek()
            if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
                raise UsageError(f"{path} is a workbook or an archive: save it as CSV")
            wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            if b"\0" in start and not wide:
                raise UsageError(f"{path} {_NOT_TEXT}")
            # Only titles have letters beyond ASCII.
            yield io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="replace", newline="")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    with opened_as_text(path) as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB")
    if "\0" in text:
        raise UsageError(f"{path} {_NOT_TEXT}")
    return text


def looks_like_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*[{\]]|\{\s*")', text))


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def parse_json_lines(path: Path, text: str) -> list[Any]:
    """Every JSON value in the text: one for plain JSON, and one a line for JSON Lines."""
    decoder, values, end = json.JSONDecoder(object_pairs_hook=unique_keys), [], 0
    try:
        while filled := _FILLED.search(text, end):
            value, end = decoder.raw_decode(text, filled.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    return values
