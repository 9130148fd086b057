"""Races our best beside the peers, on fresh samples."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from fmhatune.errors import UsageError
from fmhatune.measure.contender import FINAL, Contender, Pace
from fmhatune.measure.ratio import change, median_interval, time_ratio
from fmhatune.records import PeerResult, Result, Standing, Timing
from fmhatune.search.context import TuningContext
from fmhatune.workers.fork_server import WorkerLost
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

PEERS = ("fa4", "fa3", "cudnn", "flash")
_Fetched = tuple[Path | None, str | None]  # a peer's folder if it has one, and any remark on its kernel
_ALONE = Pace(rested=False, rounds=3)
_TIE = 0.005


@dataclass(frozen=True)
class Final:
    """The outcome of a final race. `ours` has the best first, and `timings` has the contenders that ran."""

    ours: list[Result]
    peers: list[PeerResult]
    timings: list[tuple[Result | PeerResult, Timing]]


def _built_in(context: TuningContext, problem: Problem, name: str) -> _Fetched | None:
    """Gives None for FlashAttention-3 and -4 where they are not to be had."""
    assert context.gpu
    if name == "fa3" and not (context.arch == "sm90" and find_spec("flash_attn_interface")):
        return None
    if name != "fa4":
        return None, None
    on_this_card = context.arch, problem, context.gpu.card.sm_count
    if handicap := context.provider.fa4_handicap(*on_this_card):
        logging.getLogger(__name__).warning("warning: %s", handicap)
    folder = context.provider.fetch_fa4(*on_this_card)
    return (folder, handicap) if folder else None


def _peer(
    context: TuningContext, problem: Problem, name: str, fetch: Callable[[], _Fetched | None]
) -> tuple[PeerResult, Contender] | None:
    """Puts a peer through the gate, if it is to be had."""
    assert context.gpu
    try:
        if (fetched := fetch()) is None:
            return None
        contender, remark = Contender(name, fetched[0]), fetched[1]
        refusal = context.gpu.refusal(problem, contender)
    except UsageError as error:
        contender, refusal = Contender(name), str(error)
    except WorkerLost as lost:
        return PeerResult(problem, name, lost.status, detail=str(lost)), Contender(name)
    if refusal:
        return PeerResult(problem, name, "unavailable", detail=refusal), contender
    verdict = context.gpu.check(problem, contender)
    detail = verdict.detail or remark
    return PeerResult(problem, name, verdict.status, rel_error=verdict.rel_error, detail=detail), contender


def _failed(who: Result | PeerResult, lost: WorkerLost) -> Result | PeerResult:
    if isinstance(who, Result):
        who = replace(who, score_us=None, standing=None)
    return replace(who, status=lost.status, time_us=None, detail=f"while being timed: {lost}")


def _race(
    context: TuningContext, problem: Problem, field: dict[Contender, Result | PeerResult]
) -> dict[Contender, Timing]:
    """Races the field.

    If the worker is lost, each contender runs alone to show who is to blame, and the rest race again.
    """
    assert context.gpu
    for last_try in (False, True):
        running = [contender for contender, who in field.items() if who.status == "ok"]
        try:
            timings = context.gpu.race(problem, running, FINAL[context.timing]) if running else []
            return dict(zip(running, timings, strict=True))
        except WorkerLost as lost:
            if last_try:
                raise UsageError(f"the final race failed twice, with no kernel to blame: {lost}") from None
        for contender in running:
            try:
                context.gpu.race(problem, [contender], _ALONE)
            except WorkerLost as lost:
                field[contender] = _failed(field[contender], lost)
    raise AssertionError("the last try returns or raises")


def disturbance(timing: Timing) -> str | None:
    others = timing.other_processes
    return f"{others} other process(es) had the GPU open while it was timed" if others else None


def _standing(own: Timing, winner: Timing, default: Timing | None, joules: float | None) -> Standing:
    _, low, high = median_interval(own.samples_us)
    gain, gain_low, gain_high = time_ratio(default, own) if default else (None, None, None)
    return Standing(low, high, change(time_ratio(own, winner), _TIE) != "slower", gain, gain_low, gain_high, joules)


def run_final(
    context: TuningContext, entrants: Sequence[Result], default: Config | None = None, energy: bool = False
) -> Final:
    """Races entrants that have passed the gate on one problem, beside the peers.

    Gains are over the one whose config is `default`.
    """
    assert context.gpu
    problem = entrants[0].study.problem
    builds = [context.prepare(problem, entrant.config) for entrant in entrants]
    field: dict[Contender, Result | PeerResult] = {
        build.result().contender: entrant for build, entrant in zip(builds, entrants, strict=True)
    }
    peers = [_peer(context, problem, name, partial(_built_in, context, problem, name)) for name in PEERS]
    peers += [_peer(context, problem, own.name, partial(own.fetch, context.arch, problem)) for own in context.own_peers]
    field |= {contender: peer for peer, contender in filter(None, peers)}
    timings = _race(context, problem, field)
    ours = {contender: timing for contender, timing in timings.items() if isinstance(field[contender], Result)}
    winner = min(ours.values(), key=lambda timing: timing.time_us, default=None)
    usual = next((ours.get(c) for c, who in field.items() if isinstance(who, Result) and who.config == default), None)
    for contender, timing in timings.items():
        who = replace(field[contender], time_us=timing.time_us)
        if isinstance(who, Result):
            joules = context.gpu.joules(problem, contender) if energy else None
            who = replace(who, standing=_standing(timing, winner or timing, usual, joules), detail=disturbance(timing))
        elif winner:
            ratio = time_ratio(timing, winner)
            who = replace(who, speedup=ratio.median, interval=(ratio.low, ratio.high))
        field[contender] = who
    return Final(
        ours=sorted((who for who in field.values() if isinstance(who, Result)), key=lambda result: result.rank),
        peers=[who for who in field.values() if isinstance(who, PeerResult)],
        timings=[(field[contender], timing) for contender, timing in timings.items()],
    )
