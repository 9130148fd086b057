"""The columns of a workload, and what their cells may hold."""

import difflib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.workload import parsing
from fmhatune_kernels.problem import FIELDS

SIZES = [name for name, declared in FIELDS.items() if declared.is_size]
_TRUTH = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_FP8 = re.compile(r"(f(p|loat)8_?)?e4m3(fn)?")
_NOTHING = ("", "none", "null")
_MISSING = ("nan", "<na>")  # as pandas prints a missing value
# Columns that are ignored whatever they hold: remarks, and the names that an index gets in pandas or a spreadsheet.
_IGNORED = re.compile(r"(name|id|notes?|comments?|remarks?|description)(_.*|[0-9]*)|#?|index|level_[0-9]+|unnamed:.*")
_SETTING = re.compile(r"(torch\.)?(bf|fp|b?float)[0-9]+.*|half|e[45]m[23].*|causal|sm_?[0-9]+a?|\{.*'(hd|seq)':.*")


def _size(name: str, text: str) -> int:
    # A comma here is more likely a thousands separator than a list.
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}( ?k|\.0)?", text):
        raise UsageError(f"{name} takes one size of 1 or more, such as 4096 or 4k, not {text!r}")
    return parsing.sizes(name, text.removesuffix(".0").replace(" ", ""))[0]


def _truth(name: str, text: str) -> bool:
    if (word := text.removesuffix(".0")) not in _TRUTH:
        raise UsageError(f"{name} takes true or false, not {text!r}")
    return _TRUTH[word]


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


def _window(name: str, text: str) -> tuple[int, int]:
    """Parses a window's cell.

    Python writes the sides of a pair as `127`, `127.0` or `np.int64(127)`, and no limit as `None`.
    """
    if text.startswith(("(", "[")):
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
        text = re.sub(r"\.0\b", "", text).replace("none", "-1")
    return parsing.window(name, text)


def choice(name: str, text: str) -> str | None:
    """Our word for a type as torch and servers spell it. A cache of type `auto` has that of the queries."""
    word = text.removeprefix("torch.")
    if name == "kv_dtype" and word == "auto":
        return None
    return "fp8" if _FP8.fullmatch(word) else _DTYPES.get(word, word)


_BY_KIND = {"size": _size, "head_size": _size, "choice": choice, "flag": _truth, "window": _window, "cap": _amount}
READERS: dict[str, Callable[[str, str], Any]] = {
    **{name: _BY_KIND[declared.kind] for name, declared in FIELDS.items()},
    "weight": _amount,
}


def column(heading: str) -> str:
    """The name of the column under a heading, which may be spelt as a flag or in any letter case."""
    return re.sub(r"[\s-]+", "_", heading.replace("\ufeff", "").strip().lstrip("-").lower())


def read_cells(cells: Mapping[str, str]) -> dict[str, Any]:
    """The values of a row's filled cells in the columns that we know."""
    values = {}
    for name, cell in cells.items():
        text = cell.strip().lower()
        missing = text in _NOTHING or (text in _MISSING and name != "weight")  # A weight of NaN is a failed division.
        if name in READERS and not missing:
            values[name] = READERS[name](name, text)
    return values


def is_value(cell: str) -> bool:
    """Whether some flag could take the cell, which is then more than text."""
    text = cell.strip().lower()
    number = text.replace(",", "").removesuffix("%")
    for reader, word in ((_size, number), (_amount, number), (_truth, text), (_window, text)):
        try:
            reader("", word)
        except UsageError:
            continue
        return True
    return bool(_SETTING.fullmatch(text))


def require_text(place: str, name: str, cells: Sequence[str]) -> None:
    """Refuses an unknown column that may be a misspelt flag: it has mostly values, or one and a name like a flag."""
    if name in READERS or _IGNORED.fullmatch(name):
        return
    filled = [cell for cell in cells if cell.strip().lower() not in (*_NOTHING, *_MISSING)]
    if not (values := list(filter(is_value, filled))):
        return
    alike = difflib.get_close_matches(name[:60], READERS, n=1)
    if alike or 2 * len(values) >= len(filled):
        advice = f"call it {alike[0]} if it is that" if alike else f"the columns are {', '.join(READERS)}"
        raise UsageError(
            f"{place}: unknown column {name[:60]!r} holds values such as {values[0][:20]!r}: {advice}."
            " To have it ignored, start its name with note_"
        )
