"""Which stored result is the best. Times from different cards, modes or kernel sources are never ranked together."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple

from fmhatune import machine
from fmhatune.build.compiler import installed
from fmhatune.families import ARCHS, family_of
from fmhatune.records import Result, Study
from fmhatune_kernels.problem import Problem


def staleness(study: Study) -> str | None:
    """How the kernel that would be built today differs from the one that was checked, if it does."""
    if study.arch not in ARCHS or study.source_hash != family_of(study.arch).source_hash:
        return "source_hash: the kernel has been edited since"
    if (dsl := installed("nvidia-cutlass-dsl")) not in (None, study.dsl_version):
        return f"dsl_version: it was built with {study.dsl_version}, and {dsl} is installed"
    return None


def in_order(results: Iterable[Result]) -> list[Result]:
    """By problem, then study by study, each with its best first."""
    results = list(results)
    age = {study: number for number, study in enumerate(dict.fromkeys(result.study for result in results))}
    return sorted(results, key=lambda r: (astuple(r.study.problem), r.study.arch, -age[r.study], r.rank))


def winners(results: Iterable[Result], problems: Collection[Problem]) -> list[Result]:
    """What won the problems on any card, in any mode and with any source: configs worth trying. Likeliest first."""
    here = {card.name for card in machine.cards()}
    best: dict[Study, Result] = {}
    for result in in_order(r for r in results if r.time_us is not None and r.study.problem in problems):
        best.setdefault(result.study, result)
    return sorted(best.values(), key=lambda r: (r.study.gpu not in here, r.study.timing == "rested"))


def best_of_each(results: Sequence[Result]) -> list[Result]:
    """For each problem among `results`, which are oldest first. All are of one architecture and one card.

    The card is this machine's if it has results, or else that of the latest. Among a problem's studies, a current
    kernel goes before a stale one, then sustained timing before rested, then the latest.
    """
    passed = [result for result in results if result.status == "ok"]
    passed = [result for result in passed if result.study.arch == passed[-1].study.arch]
    passed = [result for result in passed if result.evidence == "measured"] or passed
    here = {card.name for card in machine.cards()}
    passed = [result for result in passed if result.study.gpu in here] or passed
    passed = [result for result in passed if result.study.gpu == passed[-1].study.gpu]
    latest = {result.study: number for number, result in enumerate(passed)}
    standing = {study: (bool(staleness(study)), study.timing == "rested", -number) for study, number in latest.items()}
    best: dict[Problem, Result] = {}
    for result in sorted(passed, key=lambda result: (standing[result.study], result.rank)):
        best.setdefault(result.study.problem, result)
    return in_order(best.values())
