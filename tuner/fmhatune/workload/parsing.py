"""Reads what users type: sizes, windows, durations, knob settings and configs."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.workload.files import unique_keys

_SIZE = re.compile(r"([0-9]{1,18})([kK]?)")
_SIDE = re.compile(r"(-1$|[0-9]{1,18})([kK]?)")
# What a number with a thousands separator looks like. No list of sizes has the first form, and one may have the second.
_ONLY_THOUSANDS = re.compile(r"[0-9]\s*,\s*0[0-9]{2}(?![0-9])")
_MAYBE_THOUSANDS = re.compile(r"(?<![0-9])[0-9]{1,3},[0-9]{3}(?![0-9kK])")
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([hms]?)")
_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}


def _number(match: re.Match[str]) -> int:
    return int(match[1]) * (1024 if match[2] else 1)


def _refuse_thousands(flag: str, text: str) -> None:
    if _ONLY_THOUSANDS.search(text):
        raise UsageError(f"{flag} {text!r} has a thousands separator: write 4096 or 4k, since a comma makes a list")


def sizes(flag: str, text: str) -> list[int]:
    """Parses a size or a list of them: `4096`, `4k` or `1k,4k`."""
    _refuse_thousands(flag, text)
    found = [_SIZE.fullmatch(word.strip()) for word in text.split(",")]
    numbers = [_number(match) for match in found if match]
    if len(numbers) != len(found) or not all(0 < number < 2**62 for number in numbers):
        raise UsageError(f"{flag} takes sizes of 1 or more, such as 4096, 4k or 1k,4k, not {text!r}")
    return list(dict.fromkeys(numbers))


def list_remark(flag: str, text: str) -> str | None:
    """A line that says how `sizes` reads a list that could be meant as one number, such as `16,384`."""
    if not _MAYBE_THOUSANDS.search(text):
        return None
    numbers = [str(number) for number in sizes(flag, text)]
    noun = "length" if "seq" in flag else "size"
    count = {1: f"one {noun}", 2: f"two {noun}s"}.get(len(numbers), f"{len(numbers)} {noun}s")
    return f"{flag} was read as {count}, {' and '.join(numbers)}: a comma makes a list, and does not mark thousands"


def window(flag: str, text: str) -> tuple[int, int]:
    """Parses a window as `LEFT,RIGHT`, where -1 is no limit."""
    _refuse_thousands(flag, text)
    sides = [_SIDE.fullmatch(word) for word in re.split(r"\s*[,;]\s*|\s+", text.strip().strip("()[]").strip())]
    if len(sides) != 2 or not (sides[0] and sides[1]):
        raise UsageError(f"{flag} takes LEFT,RIGHT, such as 4095,0, with -1 for no limit, not {text!r}")
    return _number(sides[0]), _number(sides[1])


def seconds(text: str, flag: str = "--time") -> float:
    """Parses a duration: `90`, `90s`, `10m` or `1h30m`."""
    words = text.strip().lower()
    total = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(words))
    if _DURATION.sub("", words).strip() or total <= 0:
        raise UsageError(f"{flag} takes a duration such as 90s, 10m or 1h30m, not {text!r}")
    return total


def narrowing(settings: Sequence[str] | None) -> dict[str, list[str]]:
    """Parses settings of the form `KNOB=V[,V]`. A knob that is set twice takes the values of both."""
    values: dict[str, list[str]] = {}
    for setting in settings or ():
        name, equals, text = setting.partition("=")
        if not equals:
            raise UsageError(f"--set takes KNOB=VALUE[,VALUE], not {setting!r}")
        values.setdefault(name.strip(), []).extend(text.split(","))
    return values


def config(text: str | None) -> dict[str, Any] | None:
    """Parses a JSON object of knobs, or reads a file with one.

    A result, or an export of one result, names its config.
    """
    if text is None:
        return None
    inline = text.lstrip().startswith(("{", "["))
    name = "--config" if inline else f"--config {text}"
    try:
        content = os.fsencode(text) if inline else Path(text).read_bytes()
        value = json.loads(content, object_pairs_hook=unique_keys)
    except OSError as error:
        raise UsageError(f"{name} is neither a JSON object nor a file that can be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from None
    if isinstance(value, dict) and isinstance(results := value.get("results"), list):
        if len(results) != 1:
            raise UsageError(f"{name} holds {len(results)} configs, and one is needed: export a single problem")
        if "tables" in value:
            from fmhatune.deploy.table import read_table  # It loads NumPy.

            read_table(Path("--config" if inline else text), content)
        value = results[0]
    if isinstance(value, dict):
        value = value.get("config", value)
    if not isinstance(value, dict):
        raise UsageError(f'{name} must be a JSON object of knobs, such as {{"tile_n": 128}}')
    return value


def label(text: str | None) -> str | None:
    """Checks a label. Bytes that are not UTF-8 reach Python as surrogates, which no database takes."""
    try:
        return text.encode().decode() if text else None
    except UnicodeError:
        raise UsageError("--label is not valid UTF-8") from None
