"""What the knobs are worth on one problem, and where P should go."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas

from fmhatune.catalog.space import spell
from fmhatune.estimate.explanation import Explanation, contrast
from fmhatune.records import Result
from fmhatune.report import commands
from fmhatune.report.contest import MOST_VARIANTS, Contest
from fmhatune.report.glossary import knob_meaning, terms_of, value_meaning
from fmhatune.report.parts import (
    COLOURS,
    FEWEST_POINTS,
    Figure,
    Kind,
    Section,
    Trace,
    axis,
    bars,
    counted,
    figure,
    inert,
    knobs,
    percent,
    rows_axis,
)
from fmhatune.report.problem import points
from fmhatune.search.twins import P_PATH
from fmhatune.search.worth import Pair, Worth, loss, value_in
from fmhatune_kernels.family import GENERATOR

_MOST_PAIRS = 6
_OTHER_PATH = "#9aa5b1"
_METHOD = (
    "A matched pair is two variants that differ in one knob alone, and the knob's cost is the share of speed that the "
    "slower one loses."
)
_TERMS = {
    "costs": "What the slower of a matched pair loses, in the median. With no pair, best against best.",
    "pairs": "How many pairs of variants differ in this knob alone.",
    "best against best": "The share of the winner's speed that the best variant with another value loses.",
    "runner-up": "This knob's value in the best variant that has another value than the winner.",
}


def _is_bound(worth: Worth) -> bool:
    """Whether the cost is only an upper bound, since other knobs differ too and may be to blame."""
    return not worth.pairs and worth.knob != GENERATOR


def _cost(worth: Worth) -> str:
    return "up to " * _is_bound(worth) + percent(worth.effect)


def summary(worths: Sequence[Worth]) -> str:
    """Names the knob that is known to cost the most, and any that may cost more."""
    sentences, largest = [], next((worth for worth in worths if worth.knob != GENERATOR), None)
    if families := next((worth for worth in worths if worth.knob == GENERATOR), None):
        winner, runner_up = (best.generator for best in families.bests[:2])
        sentences.append(f"The {winner} generator wins: the best {runner_up} kernel is {_cost(families)} slower.")
    if matched := next((worth for worth in worths if worth.pairs), None):
        evidence = f"the slower choice costs {_cost(matched)}, in {counted(len(matched.pairs), 'matched pair')}"
        sentences.append(f"{matched.knob} matters most: {evidence}.")
    if largest and largest is not matched:
        sentences.append(f"{largest.knob} may cost {_cost(largest)}, but it was never changed alone.")
    return " ".join(sentences)


def _costs(worths: Sequence[Worth], kind: Kind) -> Figure:
    outlined = {"color": "white", "line": {"color": COLOURS[kind], "width": 1}}
    traces = []
    for is_bound, group in itertools.groupby(worths, _is_bound):
        some = list(group)
        sizes = {"x": [round(worth.effect, 4) for worth in some], "y": [inert(worth.knob) for worth in some]}
        labels = {"text": list(map(_cost, some)), "textposition": "outside", "cliponaxis": False, "hoverinfo": "skip"}
        look = {"type": "bar", "orientation": "h", "marker": outlined if is_bound else bars(kind)}
        traces.append(look | sizes | labels)
    widest = max(0.05, *(worth.effect * 1.35 for worth in worths))
    across = axis("cost of the slower choice", tickformat=".0%", range=[0, widest], nticks=6)
    return figure(traces, across, rows_axis(), barmode="overlay", showlegend=False, height=72 + 27 * len(worths))


def _tiles(contest: Contest, ranked: Sequence[Result]) -> list[Figure]:
    best: dict[tuple[Any, Any], Result] = {}
    for result in ranked:
        if result.generator == contest.best.generator:
            best.setdefault((result.config.get("tile_m"), result.config.get("tile_n")), result)
    if len(best) < FEWEST_POINTS or not all(type(size) is int for shape in best for size in shape):
        return []
    columns, rows = (sorted(set(sizes)) for sizes in zip(*best, strict=True))
    if not (columns[1:] and rows[1:]):
        return []
    cells = [[best.get((m, n)) for m in columns] for n in rows]
    speeds = [[cell and round(contest.scale.speed(cell) or 0) for cell in row] for row in cells]
    trace = {"type": "heatmap", "x": columns, "y": rows, "z": speeds, "xgap": 2, "ygap": 2, "hoverinfo": "none"}
    trace |= {"colorscale": [[0, "#eef1f5"], [1, COLOURS[contest.scale.kind]]], "showscale": False}
    trace |= {"texttemplate": "%{z}", "textfont": {"size": 11}, "hoverongaps": False}
    trace |= {"customdata": [[cell and cell.id for cell in row] for row in cells]}
    titles = f"tile_m (best {contest.scale.label})", "tile_n"
    return [figure([trace], *(axis(name, type="category", showgrid=False, dtick=1) for name in titles), height=320)]


def _against_resources(contest: Contest, ranked: Sequence[Result]) -> list[Figure]:
    resources: dict[str, list[Any]] = {
        "shared memory (KiB)": [round(result.resources.smem_bytes / 1024, 1) for result in ranked],
        "spills (bytes)": [result.resources.spill_bytes for result in ranked],
        "joules a call (finalists)": [result.standing and result.standing.joules for result in ranked],
    }
    figures = []
    for name, values in resources.items():
        known = [(result, value) for result, value in zip(ranked, values, strict=True) if value is not None]
        if len(known) >= FEWEST_POINTS and len({value for _, value in known}) > 1:
            some, x = zip(*known, strict=True)
            figures.append(figure([points(contest, some, x)], axis(name), axis(contest.scale.label), height=320))
    return figures


def knob_worth(contest: Contest) -> Section:
    title = "What the knobs are worth"
    if not contest.worths:
        return Section(title, "That takes at least two variants with a speed.", anchor="knobs")
    worths = sorted(contest.worths, key=_is_bound)
    rows = [
        {
            "knob": worth.knob,
            "costs": _cost(worth),
            "pairs": len(worth.pairs),
            "best against best": percent(worth.best_against_best),
            "best": spell(value_in(worth.bests[0], worth.knob)),
            "runner-up": spell(value_in(worth.bests[1], worth.knob)),
            "what the knob sets": knob_meaning(contest.best, worth.knob),
        }
        for worth in worths
    ]
    table = pandas.DataFrame(rows, index=[worth.bests[1].id for worth in worths])
    ranked = [result for result in contest.passed[:MOST_VARIANTS] if contest.scale.speed(result)]
    figures = [_costs(worths, contest.scale.kind), *_tiles(contest, ranked), *_against_resources(contest, ranked)]
    note = f"{summary(contest.worths)} {_METHOD}"
    return Section(title, note, figures, [table], anchor="knobs", terms=_TERMS, links="variant", beside=1)


def _path_name(result: Result) -> str:
    value = result.config[P_PATH]
    return value_meaning(result, P_PATH, value) or spell(value)


def _paths_figure(contest: Contest, worth: Worth, pairs: Sequence[Pair]) -> Figure:
    groups = {"best against best": worth.bests[:2]}
    groups |= {f"matched pair {number}": list(pair) for number, pair in enumerate(pairs[:_MOST_PAIRS], 1)}
    traces = []
    for best, colour in zip(worth.bests[:2], (None, _OTHER_PATH), strict=True):
        side = [result for group in groups.values() for result in group if _path_name(result) == _path_name(best)]
        trace: Trace = {"type": "bar", "orientation": "h", "name": inert(f"P in {_path_name(best)}"), "y": [*groups]}
        trace |= {"x": list(map(contest.scale.speed, side)), "customdata": [result.id for result in side]}
        trace |= {"texttemplate": "%{x:.1f}", "textposition": "outside", "cliponaxis": False, "hoverinfo": "none"}
        traces.append(trace | {"marker": bars(contest.scale.kind, colour)})
    across = axis(contest.scale.label, range=[0, 1.15 * (contest.scale.speed(contest.best) or 1)])
    return figure(traces, across, rows_axis(), height=80 + 48 * len(groups))


def p_path(contest: Contest, explanations: Mapping[str, Explanation]) -> list[Section]:
    """The section on the P path, if the winner's family has that knob. `explanations` are by the ids of results."""
    title = "The P path"
    if P_PATH not in contest.best.config:
        return []
    fairer = [commands.ablate(contest.best.study, P_PATH, contest.db)]
    if (worth := next((each for each in contest.worths if each.knob == P_PATH), None)) is None:
        return [
            Section(
                title,
                f"Every variant with a speed has P in {_path_name(contest.best)}.",
                anchor="p-path",
                commands=fairer,
            )
        ]
    first, second = map(_path_name, worth.bests[:2])
    pairs = [pair for pair in worth.pairs if set(map(_path_name, pair)) == {first, second}]
    note = f"P is best in {first}. Best against best, {second} costs {percent(worth.best_against_best)} of the speed."
    for path in (first, second):
        if won := [pair for pair in pairs if _path_name(pair[0]) == path]:
            margins = " to ".join(dict.fromkeys(percent(end(map(loss, won))) for end in (min, max)))
            note += f" P in {path} wins {len(won)} of {counted(len(pairs), 'matched pair')}, by {margins}."
    note += "" if pairs else " No two variants differ in this knob alone."
    faster, slower = (explanations.get(best.id) for best in worth.bests[:2])
    if faster and slower and slower.modelled_us > faster.modelled_us:
        note += f" By the timing model, P in {second} loses because {contrast(slower, faster)}."
    rows = [
        {
            P_PATH: spell(best.config[P_PATH]),
            "variants": sum(result.config.get(P_PATH) == best.config[P_PATH] for result in contest.passed),
            f"best {contest.scale.label}": contest.scale.speed(best),
            "unlike the best in": knobs(contest.unlike_the_best(best)),
        }
        for best in worth.bests
    ]
    table = pandas.DataFrame(rows, index=[best.id for best in worth.bests])
    extras: dict[str, Any] = {"anchor": "p-path", "terms": terms_of(worth.bests), "links": "variant", "beside": 1}
    figures = [_paths_figure(contest, worth, pairs)]
    return [Section(title, note, figures, [table], commands=[] if pairs else fairer, **extras)]
