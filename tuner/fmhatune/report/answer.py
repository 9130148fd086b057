"""The first thing that is shown of a problem: its best config, how fast that is, and its lead over the peers."""

import textwrap

from fmhatune.catalog.families import caveats_of
from fmhatune.estimate.explanation import Explanation
from fmhatune.records import PeerResult, Result
from fmhatune.report import knobs, names, why
from fmhatune.report.contest import Contest
from fmhatune.report.glossary import config_table
from fmhatune.report.parts import Fact, Section
from fmhatune.report.scale import GB_PER_S, Scale

_LONGEST_EXCUSE = 240


def speed_fact(label: str, scale: Scale, result: Result) -> Fact:
    speed, time_us = scale.speed(result), scale.time_us(result)
    if speed is None or time_us is None:
        return Fact(label, "none", notes=(result.detail or "It passed, and has no speed.",))
    call = f"{time_us:,.1f} µs a call" if result.study.gpu else f"a modelled {time_us:,.1f} µs a call"
    notes = [f"95% interval {interval}"] if (interval := scale.interval(result)) else []
    notes.append(call + (f", {result.tflops:.1f} TFLOP/s" if scale.unit == GB_PER_S and result.tflops else ""))
    if ceiling := scale.ceiling:
        notes.append(f"{speed / ceiling.rate:.0%} of the {ceiling.name}, {ceiling.rate:,.0f}")
    return Fact(label, f"{speed:.1f}", scale.label, tuple(notes), ceiling and speed / ceiling.rate)


def _best_fact(contest: Contest) -> Fact:
    fact = speed_fact("Best speed", contest.scale, contest.best)
    if contest.best.time_us and not contest.best.finalist:
        return fact._replace(notes=("One trial's raw reading, which no final race has confirmed", *fact.notes))
    return fact


def _lead(scale: Scale, peer: PeerResult) -> Fact:
    assert peer.speedup
    assert peer.time_us
    low, high = peer.interval or (peer.speedup, peer.speedup)
    standing = "Lead over" if low > 1 else "Behind" if high < 1 else "Level with"
    notes = [f"95% interval {low:.3f} to {high:.3f}"] if peer.interval else []
    notes.append(f"It reaches {scale.rate(peer.time_us):.1f} {scale.unit}")
    share = scale.ceiling and scale.rate(peer.time_us) / scale.ceiling.rate
    digits = 3 if round(peer.speedup, 2) == 1 else 2
    ratio = f"{peer.speedup:.{digits}f}\N{MULTIPLICATION SIGN}"
    return Fact(f"{standing} {names.peer_name(peer.name)}", ratio, "its speed", tuple(notes), share)


def _peer_facts(contest: Contest) -> list[Fact]:
    if raced := [peer for peer in contest.peers if peer.speedup and peer.time_us]:
        return [_lead(contest.scale, peer) for peer in sorted(raced, key=lambda peer: peer.speedup or 0)]
    if contest.peers:
        return [Fact("Peers", "not raced", notes=("None could run this problem and pass the gate.",))]
    when = "at the end of a search" if contest.best.study.gpu else "only on a GPU"
    return [Fact("Peers", "not raced", notes=(f"Other libraries' kernels are raced {when}.",))]


def _peer_remark(peer: PeerResult) -> str | None:
    """Why a peer has no speed, or what should be known of the one that it has."""
    name, detail = names.peer_name(peer.name), textwrap.shorten(peer.detail or "", _LONGEST_EXCUSE, placeholder=" …")
    if peer.status == "ok":
        return detail and f"{name}: {detail}"
    return f"{name} was not raced ({peer.status}){': ' * bool(detail)}{detail}"


def _when(contest: Contest) -> str:
    study, (day, _, time) = contest.best.study, contest.tried[0].last_at.partition("T")
    versions = f"driver {study.driver} and " * bool(study.driver) + f"DSL {study.dsl_version}"
    return f"{'Measured' if study.gpu else 'Modelled'} on {day} at {time[:5]} UTC, with {versions}."


def answer(contest: Contest, explanation: Explanation | None) -> Section:
    study, best = contest.scale.study, contest.best
    title = names.short_name(study.problem)
    if not contest.passed:
        note = f"No variant has passed, of {len(contest.variants)} tried for {study.problem}"
        return Section(title, note, anchor="best")
    among = f"The best of {len(contest.variants):,} variants" if contest.variants[1:] else "The only variant tried"
    note = f"{_when(contest)} {among} for {study.problem}"
    facts = [_best_fact(contest), *_peer_facts(contest)]
    remarks = [
        best.detail and f"Warning: {best.detail}.",
        knobs.summary(contest.worths) if contest.worths else None,
        explanation and why.summary(explanation),
        contest.scale.counting,
        *map(_peer_remark, contest.peers),
        *(f"{caveat}." for caveat in caveats_of(study.arch, best.config) if not study.family),
    ]
    kept = [remark for remark in remarks if remark]
    return Section(title, note, [], [config_table(best)], anchor="best", facts=facts, remarks=kept, config=best.config)
