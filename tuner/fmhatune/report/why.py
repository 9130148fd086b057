"""Why a variant is as fast as it is, by the timing model of `tune explain`."""

from collections.abc import Sequence
from pathlib import Path

import pandas

from fmhatune.catalog.families import current_family
from fmhatune.estimate.explanation import CHAIN, UNITS, Explanation, Span
from fmhatune.records import Result
from fmhatune.report import commands
from fmhatune.report.parts import Figure, Section, Trace, axis, bars, figure, inert, rows_axis

_TITLE = "Why it is that fast (modelled)"
_IDLE = 0.005
# By the first word of a span: its name in the legend, and its colour.
_ACTIVITIES = {
    "runs": ("runs", "#5cb894"),
    "waits": ("waits", "#e1e4e8"),
    "MMA": ("MMA", "#f2a154"),
    "load": ("load", "#79abe3"),
    "store": ("store", "#a98fd6"),
}


def can_model(result: Result) -> bool:
    """Whether today's built-in generators make the very kernel that the result is of."""
    study = result.study
    return result.status == "ok" and not study.family and current_family(study.arch, study.source_hash) is not None


def summary(explanation: Explanation) -> str:
    busiest = f"{UNITS[explanation.busiest]} ({explanation.busy[explanation.busiest]:.0%} busy)"
    if explanation.limit == CHAIN:
        return f"By the timing model, a chain of waits sets its pace, and the busiest unit is {busiest}."
    return f"By the timing model, its pace is set by {busiest}."


def _busy(explanation: Explanation) -> Figure:
    busiest_first = sorted(explanation.busy.items(), key=lambda each: -each[1])
    shares = {UNITS.get(unit, unit).removeprefix("the "): share for unit, share in busiest_first if share >= _IDLE}
    trace: Trace = {"type": "bar", "orientation": "h", "y": list(map(inert, shares)), "marker": bars("emulated")}
    trace |= {"x": [round(share, 3) for share in shares.values()], "hoverinfo": "skip"}
    trace |= {"texttemplate": "%{x:.0%}", "textposition": "outside", "cliponaxis": False}
    across = axis("modelled time busy", range=[0, 1.1], tickformat=".0%", dtick=0.25)
    return figure([trace], across, rows_axis(), height=70 + 22 * len(shares))


def _timeline(spans: Sequence[Span]) -> Figure:
    tracks, traces = list(dict.fromkeys(inert(span.track) for span in spans)), []
    for word, (name, colour) in _ACTIVITIES.items():
        some = [span for span in spans if span.what.split()[0] == word]
        places = {"y": [inert(span.track) for span in some], "base": [span.start for span in some]}
        lengths = {"x": [span.end - span.start for span in some], "hovertext": [inert(span.what) for span in some]}
        look = {"marker": {"color": colour, "line": {"color": "white", "width": 0.5}}, "hoverinfo": "text"}
        traces += [{"type": "bar", "orientation": "h", "name": name, **places, **lengths, **look}] * bool(some)
    across = axis("modelled cycles, over a few steps on one SM", tickformat=",")
    down = rows_axis() | {"categoryarray": tracks}
    return figure(traces, across, down, barmode="overlay", height=80 + 26 * len(tracks))


def section(result: Result, explanation: Explanation | None, db: Path) -> Section:
    if explanation is None:
        if not commands.has_ptx(result):
            return Section(_TITLE, "The timing model needs a kernel's PTX, and this one's is not known.", anchor="why")
        if not (can_model(result) or result.study.family):
            return Section(_TITLE, "The kernel has been edited since, so the timing model cannot run it.", anchor="why")
        note = "The timing model has not been run on this variant. It needs no GPU, and takes about 20 seconds."
        return Section(_TITLE, note, anchor="why", commands=[commands.explain(result, db)], can_model=can_model(result))
    verdict = explanation.verdict
    chain = pandas.DataFrame(
        [(round(part.cycles), str(part)) for part in explanation.chain],
        columns=["cycles", f"the critical chain of a step, of {explanation.cycles_per_step:,.0f} cycles"],
    )
    figures = [_busy(explanation), *([_timeline(explanation.timeline)] if explanation.timeline else [])]
    return Section(_TITLE, f"{verdict[0].upper()}{verdict[1:]}. {explanation.label}", figures, [chain], anchor="why")
