"""One card's best speed for each problem, beside the peers."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas

from fmhatune.records import PeerResult, Result
from fmhatune.report import names
from fmhatune.report.parts import Figure, Section, axis, bars, counted, figure, inert, rows_axis
from fmhatune.report.scale import GB_PER_S, Ceiling, Scale

_OURS = "fmhatune"
_PEER_COLOURS = {"fa4": "#43a047", "fa3": "#a5d6a7", "cudnn": "#8e6bbf", "flash": "#c9c2b8"}
_OTHER_COLOURS = ("#d9738f", "#4db6c4", "#8d6e63", "#c0b030", "#546e7a")  # for a user's own peers
_TITLES = {  # by anchor
    "problems": "The best throughput",
    "backward": "The best throughput of the backward pass",
    "memory-bound": "The best throughput where memory sets the pace",
}
_COLUMNS, _FEWEST_PLACES = 3, 3  # A panel has room for so many problems, so that one bar does not fill it.
_MOST_PANELS, _MOST_BARS, _MOST_NAMED, _MOST_ROWS = 18, 12, 24, 2000
_LEGEND = {"orientation": "h", "xref": "container", "x": 0, "yref": "container", "y": 1, "yanchor": "top"}
_LEAD = "lead over the best peer"

Colours = dict[str, str]  # by the name of a peer


class Best(NamedTuple):
    """A problem's winner. `key` is the problem's id."""

    key: str
    scale: Scale
    result: Result
    peers: Sequence[PeerResult]

    @property
    def anchor(self) -> str:
        """Of the section that it belongs in."""
        if self.scale.unit == GB_PER_S:
            return "memory-bound"
        return "backward" if self.result.study.problem.backward else "problems"

    @property
    def peer_speeds(self) -> dict[str, float]:
        return {peer.name: self.scale.rate(peer.time_us) for peer in self.peers if peer.time_us}


def _peer_colours(bests: Sequence[Best]) -> dict[str, str]:
    """A colour for each peer that was raced, with the built-in ones first."""
    raced = {name for best in bests for name in best.peer_speeds}
    others = zip(sorted(raced - _PEER_COLOURS.keys()), itertools.cycle(_OTHER_COLOURS))
    return {name: colour for name, colour in _PEER_COLOURS.items() if name in raced} | dict(others)


def _bars_of(
    members: Sequence[Best], peers: Colours, ticks: list[str], across: str, along: str
) -> list[dict[str, Any]]:
    """One panel's traces: ours, and then each peer's. The speeds go `along` one axis."""
    kind = members[0].scale.kind
    series = [(_OURS, [best.scale.speed(best.result) for best in members], bars(kind))]
    for peer, colour in peers.items():
        if any(speeds := [best.peer_speeds.get(peer) for best in members]):
            series.append((inert(names.peer_name(peer)), speeds, bars(kind, colour)))
    shared = {"type": "bar", across: ticks, "customdata": [best.key for best in members], f"{along}hoverformat": ".1f"}
    return [{**shared, "name": name, along: speeds, "marker": look} for name, speeds, look in series]


def _ceiling_line(ceiling: Ceiling, **place: Any) -> dict[str, Any]:
    return {"type": "line", "line": {"dash": "dot", "width": 1}, "name": ceiling.name, "showlegend": True, **place}


def _by_name(bests: Sequence[Best], peers: Colours) -> Figure:
    """A row of bars for each problem. Those that memory bounds differ in too many ways to be set out by length."""
    ticks = [names.short_name(best.result.study.problem) for best in bests]
    traces = [trace | {"orientation": "h"} for trace in _bars_of(bests, peers, ticks, "y", "x")]
    ceiling = max(filter(None, (best.scale.ceiling for best in bests)), default=None)
    lines = [_ceiling_line(ceiling, x0=ceiling.rate, x1=ceiling.rate, yref="paper", y0=0, y1=1)] if ceiling else []
    height = 100 + len(bests) * (12 + 6 * len(traces))
    across = axis(bests[0].scale.label, side="top")
    return figure(traces, across, rows_axis(), shapes=lines, height=height, legend=_LEGEND, margin={"t": 80, "b": 10})


def _by_length(panels: dict[str, list[Best]], peers: Colours) -> Figure:
    traces: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"annotations": [], "shapes": []}
    for number, (title, members) in enumerate(panels.items(), 1):
        scale, n = members[0].scale, str(number) * (number > 1)
        ticks = [names.size_name(best.result.study.problem).replace(", ", "<br>") for best in members]
        for trace in _bars_of(members, peers, ticks, "x", "y"):
            is_new = all(other["name"] != trace["name"] for other in traces)
            traces.append(
                trace | {"xaxis": f"x{n}", "yaxis": f"y{n}", "legendgroup": trace["name"], "showlegend": is_new}
            )
        margin = 0.5 + max(_FEWEST_PLACES - len(members), 0) / 2
        layout[f"xaxis{n}"] = axis(type="category", range=[-margin, len(members) - 1 + margin])
        layout[f"yaxis{n}"] = axis(scale.label * (number % _COLUMNS == 1), **({"matches": "y"} if n else {}))
        above = {"xref": f"x{n} domain", "yref": f"y{n} domain", "x": 0.5, "y": 1, "yanchor": "bottom"}
        layout["annotations"].append({"text": f"<b>{inert(title)}</b>", "showarrow": False, **above})
        if ceiling := next(filter(None, (best.scale.ceiling for best in members)), None):
            across = {"xref": f"x{n} domain", "yref": f"y{n}", "x0": 0, "x1": 1, "y0": ceiling.rate, "y1": ceiling.rate}
            layout["shapes"].append(_ceiling_line(ceiling, **across, showlegend=not layout["shapes"]))
    rows = math.ceil(len(panels) / _COLUMNS)
    layout["grid"] = {"rows": rows, "columns": _COLUMNS, "pattern": "independent", "xgap": 0.15, "ygap": 0.36}
    layout["legend"] = _LEGEND
    layout["margin"] = {"l": 55, "r": 15, "t": 60, "b": 40}
    return figure(traces, layout.pop("xaxis"), layout.pop("yaxis"), height=60 + 210 * rows, **layout)


def _row(best: Best, peers: Colours) -> dict[str, Any]:
    speed, ceiling = best.scale.speed(best.result), best.scale.ceiling
    row: dict[str, Any] = {"problem": names.short_name(best.result.study.problem), best.scale.label: speed}
    if speed and ceiling:
        row[f"of the {ceiling.name}"] = f"{speed / ceiling.rate:.0%}"
    if leads := [peer.speedup for peer in best.peers if peer.speedup]:
        row[_LEAD] = round(min(leads), 3)
    speeds = best.peer_speeds
    return row | {f"{names.peer_name(peer)} ({best.scale.unit})": speeds.get(peer) for peer in peers}


def _chart(bests: Sequence[Best], peers: Colours) -> tuple[Figure, int]:
    """The figure, and how many of the problems it has room for."""
    if bests[0].scale.unit == GB_PER_S:
        return _by_name(bests[:_MOST_NAMED], peers), len(bests[:_MOST_NAMED])
    panels: dict[str, list[Best]] = {}
    for best in sorted(bests, key=lambda each: _panel_order(each.result)):
        panels.setdefault(names.short_name(best.result.study.problem, sizes=False), []).append(best)
    drawn = {title: some[:: math.ceil(len(some) / _MOST_BARS)] for title, some in list(panels.items())[:_MOST_PANELS]}
    return _by_length(drawn, peers), sum(map(len, drawn.values()))


def _section(anchor: str, bests: Sequence[Best], peers: Colours) -> Section:
    chart, count = _chart(bests, peers)
    table = pandas.DataFrame([_row(best, peers) for best in bests], index=[best.key for best in bests])
    note = f"The best variant of {'each of ' * (len(bests) > 1)}{counted(len(bests), 'problem')}."
    if _LEAD in table and len(leads := table[_LEAD].dropna()) > 1:
        mean = statistics.geometric_mean(leads)
        note += f" Ours is {mean:.2f} times the best peer in geometric mean, and {leads.min():.2f} at worst."
    if count < len(bests):
        note += f" The chart has {count} of them, and the table {min(len(bests), _MOST_ROWS):,}."
    note += f" {counting}" if (counting := bests[0].scale.counting) else ""
    shown = table.head(_MOST_ROWS).dropna(axis="columns", how="all")
    return Section(_TITLES[anchor], note, [chart], [shown], anchor=anchor, links="problem")


def _panel_order(result: Result) -> tuple[Any, ...]:
    """Puts the head sizes of one kind of problem side by side."""
    problem = result.study.problem
    return problem.spec.features, problem.heads != problem.kv_heads, problem.causal


def overview(bests: Sequence[Best]) -> list[Section]:
    """A section for each kind of problem whose speeds may be set side by side."""
    bests, peers = sorted(bests, key=lambda best: best.result.study.problem.order), _peer_colours(bests)
    by_anchor = {anchor: [best for best in bests if best.anchor == anchor] for anchor in _TITLES}
    sections = [_section(anchor, some, peers) for anchor, some in by_anchor.items() if some]
    return sections or [Section(_TITLES["problems"], "No variant has passed.", anchor="problems")]
