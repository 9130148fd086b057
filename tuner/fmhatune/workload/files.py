"""Reads a user's file as text, however it was saved."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError

MAX_BYTES = 10 * 10**6
_FILLED = re.compile(r"[^\s\ufeff]")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook or an archive: save it as CSV")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")  # Only titles have letters beyond ASCII.
    if "\0" in text:
        raise UsageError(f"{path} is not text in UTF-8, or in UTF-16 with a byte order mark")
    return text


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
