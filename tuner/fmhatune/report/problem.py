"""One problem: its variants, what the knobs are worth, and what failed."""

import itertools
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import pandas

from fmhatune.catalog.families import ARCHS, family_of
from fmhatune.catalog.space import spell
from fmhatune.measure.ratio import median_interval
from fmhatune.operations import flops_of
from fmhatune.records import Result, Study, Timing, config_key
from fmhatune.report.overview import speed
from fmhatune.report.parts import COLOURS, SPEED, Figure, Kind, Section, axis, bars, figure, inert, marker
from fmhatune.search.importance import importances
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec

MOST_VARIANTS = 300
_SAMPLED_CONFIGS = 2000


class Entry(NamedTuple):
    result: Result
    speed: float
    low: float | None = None
    high: float | None = None


def knobs(config: Mapping[str, object], unlike: Mapping[str, object] | None = None) -> str:
    return " ".join(f"{name}={spell(v)}" for name, v in config.items() if not unlike or unlike.get(name) != v)


def entries(passed: Sequence[Result], timings: Mapping[str, Timing]) -> list[Entry]:
    """The rows of a problem's table, from `passed`, which has the best first.

    A trial is placed by its ratio to the best, so that the card's drift is left out.
    """

    def entry(result: Result) -> Entry:
        best, work, rate = passed[0], flops_of(result.study.problem) / 1e6, speed(result) or 0.0
        if result.standing:
            return Entry(result, rate, work / result.standing.high_us, work / result.standing.low_us)
        if best.tflops and best.score_us and result.score_us:
            rate = best.tflops * best.score_us / result.score_us
        if result.id not in timings:
            return Entry(result, rate)
        median, low, high = median_interval(timings[result.id].samples_us)
        return Entry(result, rate, rate * median / high, rate * median / low)

    return list(map(entry, passed))


def _points(kind: Kind, some: Sequence[Entry], x: Sequence[Any], **more: Any) -> dict[str, Any]:
    texts = [inert(knobs(entry.result.config)).replace(" ", "<br>") for entry in some]
    points = {"x": list(x), "y": [round(entry.speed, 1) for entry in some], "hovertext": texts, "marker": marker(kind)}
    return {"type": "scatter", "mode": "markers", "name": "variants", **points, **more}


def _ranking(kind: Kind, ranked: Sequence[Entry]) -> Figure:
    traces = []
    for tied in (False, True):
        places = [at for at, e in enumerate(ranked) if bool(e.result.standing and e.result.standing.tied) == tied]
        some = [ranked[at] for at in places]
        reach = [[round(abs((end or e.speed) - e.speed), 1) for end in (e.high, e.low)] for e in some]
        errors = {"array": [up for up, _ in reach], "arrayminus": [down for _, down in reach], "width": 0}
        look = {"name": "the winner and its ties", "marker": marker(kind, color="#d81b60")} if tied else {}
        traces.append(_points(kind, some, [at + 1 for at in places], error_y=errors, **look))
    return figure(traces, axis("rank"), axis(SPEED[kind]))


def _progress(kind: Kind, ranked: Sequence[Entry], trials: Sequence[Result]) -> Figure:
    number = {trial.id: at for at, trial in enumerate(trials, 1)}
    tried = sorted(ranked, key=lambda entry: number[entry.result.id])
    x, best = [number[e.result.id] for e in tried], list(itertools.accumulate((round(e.speed, 1) for e in tried), max))
    line = {"type": "scatter", "mode": "lines", "x": x, "y": best, "line": {"shape": "hv", "color": "#444", "width": 1}}
    return figure([_points(kind, tried, x), {**line, "name": "best so far"}], axis("trial"), axis(SPEED[kind]))


def variants(kind: Kind, ranked: Sequence[Entry], trials: Sequence[Result]) -> Section:
    best = ranked[0].result
    rows = [
        {
            "rank": rank,
            SPEED[kind]: round(entry.speed, 1),
            "95% interval": entry.low and f"{entry.low:.1f} to {entry.high:.1f}",
            "from": "final race" + ", tied" * (r.standing.tied and r is not best) if r.standing else r.evidence,
            "unlike the best in": knobs(r.config, best.config),
        }
        for rank, entry in enumerate(ranked, 1)
        for r in [entry.result]
    ]
    note = (
        f"{len(trials)} were tried, and the best {len(ranked)} that passed are shown. The best is {knobs(best.config)}."
    )
    figures = [_ranking(kind, ranked), _progress(kind, ranked, trials)]
    return Section("Every variant", note, figures, [pandas.DataFrame(rows).dropna(axis="columns", how="all")])


def p_path(kind: Kind, ranked: Sequence[Entry]) -> Section:
    sides: dict[str, dict[str, Entry]] = {}
    for entry in ranked:
        rest = dict(entry.result.config)
        sides.setdefault(spell(rest.pop("p_path", None)), {}).setdefault(config_key(rest), entry)
    if len(sides) < 2:
        return Section("The P path", "Only one was tried. `tune ablate --knob p_path` gives both the same budget.")
    (first, own), (second, other), *_ = sides.items()
    pairs, bests = (
        [(own[key], other[key]) for key in own if key in other],
        [next(iter(s.values())) for s in (own, other)],
    )
    table = pandas.DataFrame(
        {
            "p_path": [first, second],
            "variants": [len(own), len(other)],
            f"best {SPEED[kind]}": [round(best.speed, 1) for best in bests],
            "config": [knobs(best.result.config) for best in bests],
        }
    )
    note = f"Best against best, {second} has {bests[1].speed / (bests[0].speed or 1):.1%} of the speed of {first}."
    if not pairs:
        return Section("The P path", f"{note} No two variants differ in this knob alone.", [], [table])
    share = pandas.Series([b.speed / (a.speed or 1) for a, b in pairs]).median()
    note += f" In {len(pairs)} pair(s) that differ in nothing else, it has a median of {share:.1%}."
    ends = [function(entry.speed for pair in pairs for entry in pair) for function in (min, max)]
    equal = {"type": "scatter", "mode": "lines", "x": ends, "y": ends, "line": {"dash": "dot", "color": "#444"}}
    points = _points(kind, [b for _, b in pairs], [round(a.speed, 1) for a, _ in pairs], name="matched pairs")
    titles = (axis(f"{SPEED[kind]} with {name}") for name in (first, second))
    return Section("The P path", note, [figure([points, {**equal, "name": "equal"}], *titles)], [table])


def _tiles(kind: Kind, ranked: Sequence[Entry]) -> list[Figure]:
    best: dict[tuple[Any, Any], int] = {}
    for entry in reversed(ranked):
        best[entry.result.config.get("tile_m"), entry.result.config.get("tile_n")] = round(entry.speed)
    if not all(type(size) is int for shape in best for size in shape):
        return []
    rows, columns = (sorted(set(sizes)) for sizes in zip(*best, strict=True))
    cells = {"x": columns, "y": rows, "z": [[best.get((m, n)) for n in columns] for m in rows], "xgap": 2, "ygap": 2}
    look = {"colorscale": [[0, "#eef1f5"], [1, COLOURS[kind]]], "texttemplate": "%{z}", "showscale": False}
    sides = (axis(name, type="category", showgrid=False) for name in (f"tile_n (best {SPEED[kind]})", "tile_m"))
    return [figure([{"type": "heatmap", "hoverongaps": False, **cells, **look}], *sides)]


def knob_worth(kind: Kind, ranked: Sequence[Entry]) -> Section:
    shares = importances([entry.result.config for entry in ranked], [entry.speed for entry in ranked])
    bar = {"type": "bar", "orientation": "h", "x": list(shares.values()), "y": list(map(inert, shares))}
    sides = axis("importance", tickformat=".0%"), axis(autorange="reversed", type="category")
    figures = [figure([{**bar, "marker": bars(kind)}], *sides)] if shares else []
    figures += _tiles(kind, ranked)
    costs: dict[str, list[Any]] = {
        "shared memory (KiB)": [round(entry.result.resources.smem_bytes / 1024, 1) for entry in ranked],
        "spills (bytes)": [entry.result.resources.spill_bytes for entry in ranked],
        "joules a call (finalists)": [entry.result.standing and entry.result.standing.joules for entry in ranked],
    }
    for name, values in costs.items():
        if any(value is not None for value in values):
            figures.append(figure([_points(kind, ranked, values)], axis(name), axis(SPEED[kind])))
    note = "Importance is how much a knob sets the fastest quarter of these trials apart from the rest (PED-ANOVA)."
    return Section("What the knobs are worth", note if shares else "Too few trials to rank the knobs.", figures)


@cache
def _illegal(arch: str, spec: Spec) -> pandas.DataFrame:
    """Why configs are illegal, counted on a sample, since listing a whole space takes seconds."""
    family, chance, reasons = family_of(arch), random.Random(0), Counter[str]()
    for _ in range(_SAMPLED_CONFIGS):
        try:
            family.plan(spec, {knob.name: chance.choice(knob.values) for knob in family.knobs})
        except Illegal as illegal:
            reasons[illegal.reason] += 1
    rows = [(f"{count / _SAMPLED_CONFIGS:.1%}", reason) for reason, count in reasons.most_common()]
    return pandas.DataFrame(rows, columns=["of all configs, about", "are illegal for"])


def failures(study: Study, trials: Sequence[Result]) -> Section:
    failed = [(trial.status, trial.detail, knobs(trial.config)) for trial in trials if trial.status != "ok"]
    tables = [pandas.DataFrame(failed[:MOST_VARIANTS], columns=["status", "why", "config"])]
    if study.family is None and study.arch in ARCHS:
        tables.append(_illegal(study.arch, study.problem.spec))
    return Section("What failed or was illegal", f"{len(failed)} of {len(trials)} variants failed.", [], tables)
