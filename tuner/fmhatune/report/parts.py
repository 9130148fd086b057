"""What a view is made of. Figures are Plotly's own JSON, which is far quicker to make than its objects."""

import html
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas

Kind = Literal["measured", "emulated", "stale"]
Figure = dict[str, Any]

COLOURS = {"measured": "#1565c0", "emulated": "#e08a00", "stale": "#8d8d8d"}
HATCH = {"measured": "", "emulated": "/", "stale": "x"}
SYMBOLS = {"measured": "circle", "emulated": "diamond-open", "stale": "x-thin-open"}
SPEED = {"measured": "TFLOP/s", "emulated": "estimated TFLOP/s", "stale": "TFLOP/s (stale)"}
BANNERS = {
    "measured": "Measured: checked and timed on a GPU.",
    "emulated": "Emulated: checked on a CPU. Every speed here is an estimate, and nothing was timed.",
    "stale": "Stale: these results are of other kernels or drivers than today's. Tune again.",
}


@dataclass(frozen=True)
class Section:
    """One part of a view: a title, a note, figures, tables and code. Every string is plain text."""

    title: str
    note: str = ""
    figures: list[Figure] = field(default_factory=list)
    tables: list[pandas.DataFrame] = field(default_factory=list)
    code: str = ""

    def to_json(self) -> dict[str, Any]:
        tables = [json.loads(table.to_json(orient="split", index=False)) for table in self.tables if len(table)]
        return {**vars(self), "tables": tables}


def inert(text: object) -> str:
    """Escapes text for a figure. Plotly reads tags in text, and a notebook reads mathematics."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def marker(kind: Kind, **more: Any) -> dict[str, Any]:
    return {"color": COLOURS[kind], "symbol": SYMBOLS[kind], "size": 7, **more}


def bars(kind: Kind) -> dict[str, Any]:
    return {"color": COLOURS[kind], "pattern": {"shape": HATCH[kind]}}


def axis(title: str = "", **more: Any) -> dict[str, Any]:
    return {"title": {"text": inert(title)}, "automargin": True, "gridcolor": "#e6e6e6", "zeroline": False, **more}


def figure(traces: list[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    usual = {
        "height": 330,
        "margin": {"l": 55, "r": 15, "t": 35, "b": 45},
        "plot_bgcolor": "white",
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0},
    }
    return {"data": traces, "layout": {**usual, "xaxis": x, "yaxis": y, **layout}}
