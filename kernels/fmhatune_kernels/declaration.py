"""How a field of a problem is declared, and the checks that give each kind of value one spelling."""

from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal

# Kernels index rows and tiles with signed 32-bit integers, and add offsets to them.
MAX_LENGTH = 2**29
MAX_HEAD_SIZE, HEAD_SIZE_STEP = 256, 8
SOFTCAP_RANGE = (1e-6, 1e12)

Window = tuple[int, int]
Kind = Literal["size", "head_size", "choice", "flag", "window", "cap"]


@dataclass(frozen=True)
class Declaration:
    """What the tuner knows of a field. Its flag, workload column, route parameter and stored form follow from this.

    `kind` decides how a value is typed, checked and stored. A `later` field is one that the first release lacked: at
    its default it is left out of JSON and of stored keys, so that older ones stay equal. A field that `follows`
    another is None whenever it has that one's value.
    """

    kind: Kind
    help: str
    default: Any = MISSING
    choices: tuple[str, ...] = ()
    later: bool = False
    follows: str | None = None

    @property
    def is_size(self) -> bool:
        return self.kind in ("size", "head_size")

    def checked(self, name: str, value: Any, causal: bool = False) -> Any:
        """The value in its one spelling. Raises ValueError if it is not allowed."""
        if value is None and self.default is None:
            return None
        match self.kind:
            case "size" | "head_size":
                return _checked_size(name, value, self.kind)
            case "flag":
                return checked_flag(name, value)
            case "window":
                return checked_window(value, causal)
            case "cap":
                return checked_softcap(value)
        if value not in self.choices:
            raise ValueError(f"{name} {value!r} is not supported: use {' or '.join(self.choices)}")
        return str(value)


def declare(kind: Kind, help: str, default: Any = MISSING, **details: Any) -> Any:
    """A dataclass field with its `Declaration`."""
    return field(default=default, metadata={Declaration: Declaration(kind, help, default, **details)})


def declarations(cls: Any) -> dict[str, Declaration]:
    return {each.name: each.metadata[Declaration] for each in fields(cls)}


def _is_whole(value: Any) -> bool:
    """NumPy's integers count, and truth values do not."""
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def _checked_size(name: str, size: Any, kind: Kind) -> int:
    if not (type(size) is int or _is_whole(size) or (isinstance(size, Real) and float(size).is_integer())):
        raise ValueError(f"{name} must be a whole number, not {size!r}")
    if kind == "head_size" and (size % HEAD_SIZE_STEP or not 0 < size <= MAX_HEAD_SIZE):
        raise ValueError(f"{name} {size} is not supported: use a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}")
    if not 1 <= size <= MAX_LENGTH:
        raise ValueError(f"{name} must be between 1 and {MAX_LENGTH}, not {size}")
    return int(size)


def checked_flag(name: str, value: Any) -> bool:
    """Takes a truth value, 0 or 1. Another number may be meant for something else, such as flash-attn's scale."""
    if not (value is None or value == 0 or value == 1):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def checked_window(window: Any, causal: bool) -> Window | None:
    """Gives each mask one spelling, so that equal problems compare equal."""
    if window is None:
        return None
    sides = list(window) if isinstance(window, tuple | list) else []
    if len(sides) != 2 or not all(side is None or (_is_whole(side) and side >= -1) for side in sides):
        raise ValueError(f"window must be (left, right), each 0 or more, or -1 for no limit, not {window!r}")
    left, right = (-1 if side is None or side >= MAX_LENGTH else int(side) for side in sides)
    return None if left == -1 and (causal or right == -1) else (left, 0 if causal else right)


def checked_softcap(softcap: Any) -> float | None:
    """A cap of 0 is no cap, as in flash-attn."""
    number = isinstance(softcap, int | float | Real) and not isinstance(softcap, bool)
    if softcap is None or (number and softcap == 0):
        return None
    if not (number and SOFTCAP_RANGE[0] <= float(softcap) <= SOFTCAP_RANGE[1]):
        raise ValueError(f"softcap must be a number from {SOFTCAP_RANGE[0]:g} to {SOFTCAP_RANGE[1]:g}, not {softcap!r}")
    return float(softcap)
