"""The variants of one problem: those that passed, those that failed, and why others were never tried."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import pandas

from fmhatune.catalog.families import built_in_family
from fmhatune.records import Result
from fmhatune.report import commands
from fmhatune.report.contest import MOST_VARIANTS, Contest
from fmhatune.report.glossary import terms_of
from fmhatune.report.parts import (
    FEWEST_POINTS,
    Figure,
    Section,
    Trace,
    axis,
    counted,
    counting_axis,
    figure,
    knobs,
    marker,
)
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec

_SAMPLED_CONFIGS = 2000
_WINNER = "#d81b60"
_HOW_TIMED = (
    "The finalists were timed in one long race, which gives each an interval. Any other variant had a short trial "
    "against the leader, and its ratio places it on the winner's scale."
)
_TERMS = {
    "95% interval": "Only a final race has enough rounds for an interval.",
    "of the best": "Its speed as a share of the winner's.",
    "from": "Where the speed comes from. Tied means that the final race did not show it 0.5% slower than the winner.",
}


def points(contest: Contest, some: Sequence[Result], x: Sequence[Any], **more: Any) -> Trace:
    """A trace of variants' speeds, each of which can be clicked."""
    places = {"x": list(x), "y": list(map(contest.scale.speed, some)), "customdata": [result.id for result in some]}
    hover: Trace = {"text": [contest.ranks[result.id] for result in some]}
    hover |= {"hovertemplate": f"ranked %{{text}}: %{{y:.1f}} {contest.scale.label}<extra></extra>"}
    look = {"type": "scatter", "mode": "markers", "name": "variants", "marker": marker(contest.scale.kind)}
    return {**look, **places, **hover, **more}


def _ranking(contest: Contest, ranked: Sequence[Result]) -> Figure:
    scale = contest.scale
    finalists, others = ([result for result in ranked if result.finalist == side] for side in (True, False))
    traces = [points(contest, others, [contest.ranks[result.id] for result in others])]
    if finalists:
        ends = [(scale.speed(result) or 0, result.standing) for result in finalists if result.standing]
        up = [round(scale.rate(final.low_us) - speed, 1) for speed, final in ends]
        down = [round(speed - scale.rate(final.high_us), 1) for speed, final in ends]
        look = {"name": "finalists", "marker": marker(scale.kind, color=_WINNER)}
        look |= {"error_y": {"array": up, "arrayminus": down, "width": 0, "color": _WINNER}}
        traces.append(points(contest, finalists, [contest.ranks[result.id] for result in finalists], **look))
    return figure(traces, counting_axis("rank", len(ranked)), axis(scale.label), height=230)


def _progress(contest: Contest, ranked: Sequence[Result]) -> Figure:
    in_order = sorted(contest.tried, key=lambda each: each.first_at)
    numbers = {each.result.id: number for number, each in enumerate(in_order, 1)}
    tried = sorted(ranked, key=lambda result: numbers[result.id])
    dots = points(contest, tried, [numbers[result.id] for result in tried])
    line = {"type": "scatter", "mode": "lines", "name": "best so far", "hoverinfo": "skip", "x": dots["x"]}
    line |= {"y": list(itertools.accumulate(dots["y"], max)), "line": {"shape": "hv", "color": "#444", "width": 1}}
    return figure([dots, line], counting_axis("trial", len(in_order)), axis(contest.scale.label), height=230)


def source_of(contest: Contest, result: Result) -> str:
    """Where a variant's speed comes from."""
    if result.standing:
        return "final race, tied" if result.standing.tied and result is not contest.best else "final race"
    return "trial" if result.study.gpu else "timing model"


def variants(contest: Contest) -> Section:
    scale, ranked = contest.scale, contest.passed[:MOST_VARIANTS]
    best_us = scale.time_us(contest.best)
    rows = [
        {
            "rank": contest.ranks[result.id],
            scale.label: scale.speed(result),
            "of the best": f"{best_us / time_us:.1%}" if best_us and (time_us := scale.time_us(result)) else None,
            "95% interval": scale.interval(result),
            "from": source_of(contest, result),
            "unlike the best in": knobs(contest.unlike_the_best(result)) or None,
        }
        for result in ranked
    ]
    table = pandas.DataFrame(rows, index=[result.id for result in ranked]).dropna(axis="columns", how="all")
    note = f"{counted(len(contest.passed), 'variant')} passed"
    note += f", and the best {len(ranked)} are shown." if len(ranked) < len(contest.passed) else "."
    note += f" {_HOW_TIMED}" if len({result.finalist for result in ranked}) > 1 else ""
    timed = [result for result in ranked if scale.speed(result)]
    figures = [_ranking(contest, timed), _progress(contest, timed)] if len(timed) >= FEWEST_POINTS else []
    terms = _TERMS | terms_of(ranked)
    return Section("Every variant", note, figures, [table], anchor="variants", terms=terms, links="variant", beside=2)


@cache
def _illegal(arch: str, generator: str, spec: Spec) -> pandas.DataFrame:
    """Why configs are illegal, counted on a sample, since listing a whole space takes seconds."""
    family, chance, reasons = built_in_family(arch, generator), random.Random(0), Counter[str]()
    for _ in range(_SAMPLED_CONFIGS if family and not family.lacks(spec) else 0):
        assert family
        try:
            family.plan(spec, {knob.name: chance.choice(knob.values) for knob in family.knobs})
        except Illegal as illegal:
            reasons[illegal.reason] += 1
    rows = [(f"{count / _SAMPLED_CONFIGS:.1%}", reason) for reason, count in reasons.most_common()]
    return pandas.DataFrame(rows, columns=["share of all configs", "why they are illegal"])


def failures(contest: Contest) -> Section:
    study, failed = contest.scale.study, contest.failed[:MOST_VARIANTS]
    rows = [(result.status, result.detail, knobs(result.config)) for result in failed]
    tables = [pandas.DataFrame(rows, columns=["status", "why", "config"], index=[result.id for result in failed])]
    if study.family is None:
        tables.append(_illegal(study.arch, contest.best.generator, study.problem.spec))
    note = f"{len(contest.failed):,} of {counted(len(contest.variants), 'variant')} failed."
    note = note if failed else "No variant failed. A search never tries an illegal config."
    note += f" The first {len(failed)} are shown." if len(failed) < len(contest.failed) else ""
    links: Any = "variant" if failed else None
    return Section(
        "What failed or was illegal", note, [], tables, anchor="failures", terms=terms_of(failed), links=links
    )


def next_steps(contest: Contest) -> Section:
    tried = max(Counter(result.generator for result in contest.variants).values())
    lines = commands.for_problem(contest.scale.study, tried, bool(contest.passed), contest.db)
    return Section("To use it, or to search on", anchor="commands", commands=lines)
