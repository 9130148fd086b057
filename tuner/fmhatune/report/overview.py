"""One card's best throughput for each problem, beside the peers."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import pandas

from fmhatune.records import PeerResult, Result, Study
from fmhatune.report.parts import SPEED, Figure, Kind, Section, axis, bars, figure, inert
from fmhatune_kernels.problem import Problem

Peers = Mapping[Study, Sequence[PeerResult]]

_PEERS = {"fa4": ("FlashAttention-4", "#43a047"), "cudnn": ("cuDNN", "#8e6bbf"), "flash": ("torch flash", "#c9c2b8")}
# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first that is part of a card's name counts.
_PEAKS = {"PCIe": 756, "NVL": 835, "H100": 989, "H200": 989, "GB200": 2500, "B200": 2250, "GB300": 2500, "B300": 2250}
_COLUMNS, _MOST_PANELS, _MOST_BARS, _MOST_ROWS = 3, 18, 12, 2000


def speed(result: Result) -> float | None:
    return result.tflops if result.study.gpu else result.estimated_tflops


def _panel(problem: Problem) -> str:
    heads = f", {problem.heads}/{problem.kv_heads} heads" if problem.heads != problem.kv_heads else ""
    return f"{problem.spec}{heads}".replace(", bf16", "")


def _length(length: int) -> str:
    return f"{length // 1024}k" if length % 1024 == 0 else str(length)


def _ticks(problems: Sequence[Problem]) -> list[str]:
    """Each problem's label on an axis: its length, and whatever else tells it from the others."""
    words = [problem.words() for problem in problems]
    ticks = [_length(p.seq) + f" over {_length(p.seq_k)}" * (p.seq != p.seq_k) for p in problems]
    if len(set(ticks)) < len(ticks):
        differing = [n for n in words[0] if n not in ("seq", "seq_k") and len({each.get(n) for each in words}) > 1]
        ticks = ["<br>".join([t, *(f"{n} {w.get(n)}" for n in differing)]) for t, w in zip(ticks, words, strict=True)]
    return ticks


def throughput(kind: Kind, bests: Sequence[Result], peers: Peers) -> Figure:
    panels: dict[str, list[Result]] = {}
    for best in sorted(
        bests, key=lambda r: (r.study.problem.heads != r.study.problem.kv_heads, r.study.problem.causal)
    ):
        panels.setdefault(_panel(best.study.problem), []).append(best)
    card = bests[0].study.gpu or ""
    peak = next((peak for name, peak in _PEAKS.items() if name in card and "MIG" not in card), None)
    traces: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"annotations": [], "shapes": []}
    for number, (title, members) in enumerate(list(panels.items())[:_MOST_PANELS], 1):
        members, n = members[:: math.ceil(len(members) / _MOST_BARS)], str(number) * (number > 1)
        series = {"fmhatune": ([speed(best) for best in members], bars(kind))}
        for key, (name, colour) in _PEERS.items():
            rates = [next((p.tflops for p in peers.get(best.study, ()) if p.name == key), None) for best in members]
            series |= {name: (rates, {**bars(kind), "color": colour})} if any(rates) else {}
        place = {"x": _ticks([best.study.problem for best in members]), "xaxis": f"x{n}", "yaxis": f"y{n}"}
        for name, (rates, look) in series.items():
            legend = {"name": name, "legendgroup": name, "showlegend": all(trace["name"] != name for trace in traces)}
            traces.append({"type": "bar", "y": rates, "marker": look, "yhoverformat": ".0f", **place, **legend})
        layout[f"xaxis{n}"] = axis(type="category")
        layout[f"yaxis{n}"] = axis(SPEED[kind] * (number % _COLUMNS == 1), **({"matches": "y"} if n else {}))
        above = {"xref": f"x{n} domain", "yref": f"y{n} domain", "x": 0.5, "y": 1, "yanchor": "bottom"}
        layout["annotations"].append({"text": f"<b>{inert(title)}</b>", "showarrow": False, **above})
        if peak:
            across = {"xref": f"x{n} domain", "yref": f"y{n}", "x0": 0, "x1": 1, "y0": peak, "y1": peak}
            legend = {"name": "data-sheet peak", "showlegend": not n}
            layout["shapes"].append({"type": "line", "line": {"dash": "dot", "width": 1}, **across, **legend})
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(layout["annotations"]) / columns)
    layout["grid"] = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.15}
    layout["legend"] = {"orientation": "h", "x": 0, "yref": "container", "y": 1, "yanchor": "top"}
    layout["margin"] = {"l": 55, "r": 15, "t": 65, "b": 30}
    return figure(traces, layout.pop("xaxis"), layout.pop("yaxis"), height=90 + 220 * rows, **layout)


def best_table(kind: Kind, bests: Sequence[Result], peers: Peers) -> pandas.DataFrame:
    rows = []
    for best in bests:
        ran = [peer for peer in peers.get(best.study, ()) if peer.tflops and peer.speedup]
        row: dict[str, Any] = {"problem": str(best.study.problem), SPEED[kind]: round(speed(best) or math.nan, 1)}
        if ran:
            row["over the better peer"] = round(min(peer.speedup or 0 for peer in ran), 3)
        rows.append(row | {peer.name: round(peer.tflops or 0, 1) for peer in ran})
    return pandas.DataFrame(rows)


def overview(kind: Kind, bests: Sequence[Result], peers: Peers) -> list[Section]:
    if not bests:
        return [Section("The best throughput", "No variant has passed.")]
    bests = sorted(bests, key=lambda best: best.study.problem.order)
    table, note = best_table(kind, bests, peers), f"By length, for {len(bests)} problem(s)."
    if "over the better peer" in table:
        ratios = table["over the better peer"].dropna()
        mean = statistics.geometric_mean(ratios)
        note += f" Ours is {mean:.2f} times the better peer in geometric mean, and {ratios.min():.2f} at worst."
    return [Section("The best throughput", note, [throughput(kind, bests, peers)], [table.head(_MOST_ROWS)])]
