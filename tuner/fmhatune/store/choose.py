"""Which stored result is the best. Times from different cards, modes or kernel sources are never ranked together."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from fmhatune.catalog.families import ARCHS
from fmhatune.host import machine
from fmhatune.records import Result, Study
from fmhatune.store.results import Filters, Store, about
from fmhatune.store.speeds import by_speed
from fmhatune_kernels.problem import Problem


def in_order(results: Iterable[Result]) -> list[Result]:
    """Sorts placed results by problem and then study by study, each with its fastest first."""
    results = list(results)
    age = {study: number for number, study in enumerate(dict.fromkeys(result.study for result in results))}
    return sorted(results, key=lambda r: (r.study.problem.order, r.study.arch, -age[r.study], by_speed(r)))


def _unlikeness(problem: Problem, study: Study) -> float:
    """How unlike a problem a study is, in doublings of the lengths. The other differences are weighed by judgement."""
    other, here = study.problem, {card.name for card in machine.cards()}
    lengths = (abs(math.log2(problem.seq / other.seq)) + abs(math.log2(problem.seq_k / other.seq_k))) / 2
    width = abs(math.log2(problem.batch * problem.heads / (other.batch * other.heads))) / 4
    spec = 2 * (problem.causal != other.causal) + (problem.spec != other.spec) / 2 + (problem != other) / 10
    return lengths + width + spec + (study.gpu not in here) / 20 + (study.timing == "rested") / 50


def nearest_winners(bests: Sequence[Result], problem: Problem) -> list[Result]:
    """What was fastest at this head size, on any card and with any source: configs worth trying, likeliest first."""
    timed = (best for best in reversed(bests) if best.time_us is not None and best.study.problem.hd == problem.hd)
    return sorted(timed, key=lambda best: _unlikeness(problem, best.study))


def on_card(gpu: str | None, results: Iterable[Result]) -> list[Result]:
    return [result for result in results if (gpu or "").lower() in (result.study.gpu or "").lower()]


def best_for(store: Store, problems: Collection[Problem], filters: Filters, gpu: str | None) -> list[Result]:
    """The best result of each problem that has one, or of every stored problem if none is named."""
    bests = on_card(gpu, store.bests({**filters, **about(problems)}))
    return best_of_each([result for result in bests if not problems or result.study.problem in problems])


def measured_elsewhere(store: Store, problems: Collection[Problem], filters: Filters, arch: str) -> list[Result]:
    """The measurements of the problems, or of any if none is named, on other architectures than `arch`."""
    bests = store.bests({**filters, **about(problems), "arch": [other for other in ARCHS if other != arch]})
    return [best for best in bests if best.evidence == "measured" and (not problems or best.study.problem in problems)]


def best_of_each(bests: Sequence[Result]) -> list[Result]:
    """For each problem, one of the studies' `bests`, which are oldest first. All are of one architecture and one card.

    The architecture is that of the latest study, unless that holds estimates which a label keeps apart. The card is
    this machine's if it has results, or else that of the latest. Among a problem's studies, a current kernel goes
    before a stale one, then sustained timing before rested, then long turns before short, then the latest. Families
    that compete share a final race, so among theirs the fastest wins.
    """
    deciding = [result for result in bests if result.study.gpu or not result.study.label] or bests
    passed = [result for result in bests if result.study.arch == deciding[-1].study.arch]
    passed = [result for result in passed if result.evidence == "measured"] or passed
    here = {card.name for card in machine.cards()}
    passed = [result for result in passed if result.study.gpu in here] or passed
    passed = [result for result in passed if result.study.gpu == passed[-1].study.gpu]
    best: dict[Problem, Result] = {}

    def doubts(result: Result) -> tuple[bool, ...]:
        return bool(result.stale), result.study.timing == "rested", not result.study.long_turns

    latest_first = passed[::-1]
    for result in sorted(latest_first, key=doubts):
        best.setdefault(result.study.problem, result)
    rivals = rivals_among(passed, best.values())
    return in_order(min([result, *rivals[result.study]], key=lambda each: each.rank) for result in best.values())


def rivals_among(bests: Sequence[Result], results: Collection[Result]) -> dict[Study, list[Result]]:
    """By each result's study, the bests of the other families that competed with it. `bests` are oldest first."""

    def contest(result: Result) -> tuple[Study, bool]:
        return replace(result.study, source_hash=""), bool(result.stale)

    latest: dict[tuple[Study, bool], dict[str, Result]] = {}
    for best in bests:
        latest.setdefault(contest(best), {})[best.generator] = best
    return {
        result.study: [best for name, best in latest.get(contest(result), {}).items() if name != result.generator]
        for result in results
    }
