"""The verdict on each shape, and the report of them all."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fmhatune.measure.ratio import Change, Interval
from fmhatune.records import Resources, Result
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

HEADINGS = ("problem", "verdict", "time, B over A", "interval", "registers", "spill bytes", "note")


@dataclass(frozen=True)
class Drift:
    """A config whose registers or spills differ."""

    config: Config
    a: Resources
    b: Resources


def drifts(a: Mapping[str, tuple[Config, Resources]], b: Mapping[str, tuple[Config, Resources]]) -> list[Drift]:
    """The configs that both sides have and whose resources differ. Each side is a mapping by config key."""
    both = (Drift(a[key][0], a[key][1], b[key][1]) for key in a if key in b)
    return [d for d in both if (d.a.registers, d.a.spill_bytes) != (d.b.registers, d.b.spill_bytes)]


@dataclass(frozen=True)
class Comparison:
    """The verdict on one shape. `a` and `b` are each side's best, and `ratio` is B's time over A's."""

    problem: Problem
    verdict: Change | Literal["wrong"]
    a: Result | None
    b: Result | None
    ratio: Interval | None = None
    note: str = ""
    drifts: list[Drift] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": self.problem.to_json(),
            "verdict": self.verdict,
            "time_ratio": self.ratio and self.ratio.median,
            "interval": self.ratio and self.ratio[1:],
            "note": self.note or None,
            "a": self.a and self.a.to_json(),
            "b": self.b and self.b.to_json(),
            "resource_changes": [asdict(drift) for drift in self.drifts],
        }

    def _resource(self, name: str) -> str:
        a, b = (getattr(side.resources, name) if side else None for side in (self.a, self.b))
        return str(a) if a == b else f"{a} to {b}"

    def cells(self) -> list[str]:
        ratio = (
            [f"{self.ratio.median:.3f}", f"{self.ratio.low:.3f} to {self.ratio.high:.3f}"] if self.ratio else ["", ""]
        )
        notes = [self.note, f"registers or spills changed in {len(self.drifts)} config(s)" * bool(self.drifts)]
        resources = [self._resource("registers"), self._resource("spill_bytes")]
        return [str(self.problem), self.verdict, *ratio, *resources, "; ".join(filter(None, notes))]


@dataclass(frozen=True)
class Report:
    a: str
    b: str
    paired: bool
    min_effect: float
    shapes: list[Comparison]

    @property
    def against(self) -> list[Comparison]:
        return [shape for shape in self.shapes if shape.verdict in ("slower", "wrong")]

    @property
    def method(self) -> str:
        if not any(shape.ratio for shape in self.shapes):
            return "Nothing was timed on a GPU, so this compares checks and resources only."
        how = "Paired: timed in turns on one GPU." if self.paired else "Unpaired: the two were timed in separate runs."
        return f"{how} A difference counts from {self.min_effect:.1%}. The intervals hold together at 95%."

    def to_json(self) -> dict[str, Any]:
        about = {"a": self.a, "b": self.b, "paired": self.paired, "min_effect": self.min_effect, "method": self.method}
        return {**about, "regression": bool(self.against), "shapes": [shape.to_json() for shape in self.shapes]}

    def markdown(self) -> str:
        def row(cells: Iterable[str]) -> str:
            return f"| {' | '.join(map(_as_text, cells))} |"

        table = [row(HEADINGS), "|---" * len(HEADINGS) + "|", *(row(shape.cells()) for shape in self.shapes)]
        return "\n".join([f"# {_as_text(self.b)} (B) against {_as_text(self.a)} (A)", "", self.method, "", *table, ""])


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!@]", r"\\\g<0>", " ".join(text.split()))
