"""What a kernel family offers the tuner. Nothing here needs the DSL."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from fmhatune_kernels.anatomy import Anatomy
from fmhatune_kernels.problem import Spec

Value = int | str | bool
Config = Mapping[str, Value]


@dataclass(frozen=True)
class Knob:
    """One choice that changes the generated code. Integer values are listed in rising order."""

    name: str
    values: tuple[Value, ...]
    meaning: str


class Illegal(ValueError):
    """A config that cannot work. `reason` names the rule, and the message adds this config's numbers."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason} ({detail})")
        self.reason = reason


class Plan(Protocol):
    """The resources that a legal config takes."""

    @property
    def smem_bytes(self) -> int: ...

    @property
    def tmem_columns(self) -> int: ...


@dataclass(frozen=True)
class Family:
    """A generator of attention kernels for one architecture.

    `plan` raises `Illegal` or returns what `generate` needs. `generate` imports the DSL and returns a `cute.jit`
    function with the arguments that `fmhatune_kernels.device.signature` describes. `default` is legal for its spec.
    `sources` are the files that decide the generated code. Without `anatomy` there are no estimates. Without `extras`
    it is given no window, soft cap or packed batch.
    """

    arch: str
    target: str
    knobs: tuple[Knob, ...]
    default: Callable[[Spec], Config]
    plan: Callable[[Spec, Config], Plan]
    generate: Callable[[Any], Any]
    sources: tuple[Path, ...]
    anatomy: Callable[[Any], Anatomy] | None = None
    extras: bool = False

    @cached_property
    def source_hash(self) -> str:
        digest = hashlib.sha256()
        for path in self.sources:
            digest.update(f"{path.name}\0{path.read_text(encoding='utf-8')}\0".encode())
        return digest.hexdigest()[:16]


def kernel_sources(package: Path) -> tuple[Path, ...]:
    """A built-in family's files and the shared device code. Its `__init__`, defaults and cost generate no code."""
    files = [*sorted((package.parent / "device").glob("*.py")), *sorted(package.glob("*.py"))]
    return tuple(path for path in files if path.name not in ("__init__.py", "defaults.py", "cost.py"))
