"""What a view is made of. Figures are Plotly's own JSON, which is far quicker to make than its objects."""

import html
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas

from fmhatune.catalog.space import spell
from fmhatune_kernels.family import Config

Kind = Literal["measured", "emulated", "stale"]
Figure = dict[str, Any]
Trace = dict[str, Any]

COLOURS = {"measured": "#1565c0", "emulated": "#e08a00", "stale": "#8d8d8d"}
HATCH = {"measured": "", "emulated": "/", "stale": "x"}
SYMBOLS = {"measured": "circle", "emulated": "diamond", "stale": "x"}
BANNERS = {
    "measured": "Measured: checked and timed on a GPU.",
    "emulated": "Emulated: checked on a CPU. Every speed here is an estimate from the timing model: nothing was timed.",
    "stale": "Stale: these results are of other kernels or drivers than today's. Tune again.",
}
FEWEST_POINTS = 3  # A scatter of fewer says nothing that a table does not.
_MOST_WHOLE_TICKS = 12


class Fact(NamedTuple):
    """A figure that stands alone in large type. `share` is the part of a bar to fill beneath it."""

    label: str
    value: str
    unit: str = ""
    notes: tuple[str, ...] = ()
    share: float | None = None


class Command(NamedTuple):
    purpose: str
    line: str


@dataclass(frozen=True)
class Section:
    """One part of a view. Every string is plain text.

    `anchor` names it in an address. `code` is the `commands` as one text. `config` is offered as JSON. `terms` explains
    the words of its tables and its headings. With `links`, the index of its first table and the `customdata` of its
    figures hold the ids of variants or of problems. The first few figures may stand `beside` the first table.
    `can_model` says that the timing model could be run to fill it.
    """

    title: str
    note: str = ""
    figures: list[Figure] = field(default_factory=list)
    tables: list[pandas.DataFrame] = field(default_factory=list)
    code: str = ""
    anchor: str = ""
    facts: list[Fact] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    config: Config | None = None
    terms: Mapping[str, str] = field(default_factory=dict)
    links: Literal["variant", "problem"] | None = None
    beside: int = 0
    can_model: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", self.code or "\n\n".join(command.line for command in self.commands))

    @property
    def config_json(self) -> str:
        return "" if self.config is None else json.dumps(dict(self.config), indent=2) + "\n"

    def to_json(self) -> dict[str, Any]:
        tables = [json.loads(table.to_json(orient="split")) for table in self.tables if len(table)]
        return {**vars(self), "tables": tables, "config": self.config_json}


def knobs(config: Mapping[str, object], unlike: Mapping[str, object] | None = None) -> str:
    return " ".join(f"{name}={spell(v)}" for name, v in config.items() if not unlike or unlike.get(name) != v)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """A share with as many digits as a timing can bear: 12% and 0.6%."""
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def inert(text: object) -> str:
    """Escapes text for a figure. Plotly reads tags in text, and a notebook reads mathematics."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "%&#123;")


def marker(kind: Kind, **more: Any) -> dict[str, Any]:
    return {"color": COLOURS[kind], "symbol": SYMBOLS[kind], "size": 8, **more}


def bars(kind: Kind, colour: str | None = None) -> dict[str, Any]:
    return {
        "color": colour or COLOURS[kind],
        "pattern": {"shape": HATCH[kind], "fillmode": "overlay", "fgcolor": "#555"},
    }


def axis(title: str = "", **more: Any) -> dict[str, Any]:
    label = {"text": inert(title), "standoff": 8}
    return {"title": label, "automargin": True, "gridcolor": "#eaecef", "zeroline": False, **more}


def counting_axis(title: str, count: int) -> dict[str, Any]:
    """An axis from 1 to `count`, whose ticks are whole numbers."""
    return axis(title, **({"dtick": 1} if count <= _MOST_WHOLE_TICKS else {}))


def rows_axis() -> dict[str, Any]:
    """The axis of horizontal bars: a name for each, from the top down."""
    return axis(type="category", autorange="reversed", showgrid=False, ticksuffix=" ", dtick=1)


def figure(traces: list[Trace], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    usual = {
        "height": 260,
        "margin": {"l": 55, "r": 15, "t": 28, "b": 42},
        "plot_bgcolor": "white",
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0, "traceorder": "normal"},
        "hovermode": "closest",
    }
    return {"data": traces, "layout": {**usual, "xaxis": x, "yaxis": y, **layout}}
