"""The first thing that is shown of a problem: its best config, how fast that is, and its lead over the peers."""

from fmhatune.catalog.families import caveats_of
from fmhatune.estimate.explanation import Explanation
from fmhatune.records import PeerResult, Result
from fmhatune.report import knobs, names, why
from fmhatune.report.contest import Contest
from fmhatune.report.glossary import config_table
from fmhatune.report.parts import Fact, Section
from fmhatune.report.scale import GB_PER_S, Scale

PEER_NAMES = {"fa4": "FlashAttention-4", "cudnn": "cuDNN", "flash": "torch flash"}
_LONGEST_EXCUSE = 90


def speed_fact(label: str, scale: Scale, result: Result) -> Fact:
    speed, time_us = scale.speed(result), scale.time_us(result)
    if speed is None or time_us is None:
        return Fact(label, "none", notes=(result.detail or "It passed, and has no speed.",))
    call = f"{time_us:,.1f} µs a call" if result.study.gpu else f"a modelled {time_us:,.1f} µs a call"
    notes = [call + (f", {result.tflops:.1f} TFLOP/s" if scale.unit == GB_PER_S and result.tflops else "")]
    if interval := scale.interval(result):
        notes.append(f"95% interval {interval}")
    if ceiling := scale.ceiling:
        notes.append(f"{speed / ceiling.rate:.0%} of the {ceiling.name}, {ceiling.rate:,.0f}")
    return Fact(label, f"{speed:.1f}", scale.label, tuple(notes), ceiling and speed / ceiling.rate)


def _peer_fact(scale: Scale, peer: PeerResult) -> Fact:
    name = PEER_NAMES.get(peer.name, peer.name)
    if not (peer.speedup and peer.time_us):
        excuse = (peer.detail or "")[:_LONGEST_EXCUSE] + "…" * (len(peer.detail or "") > _LONGEST_EXCUSE)
        return Fact(name, "not run" if peer.status == "unavailable" else peer.status, notes=(excuse,))
    notes = [f"It reaches {scale.rate(peer.time_us):.1f} {scale.unit}"]
    notes += ["95% interval {:.3f} to {:.3f}".format(*peer.interval)] if peer.interval else []
    share = scale.ceiling and scale.rate(peer.time_us) / scale.ceiling.rate
    label = f"Lead over {name}" if peer.speedup >= 1 else f"Behind {name}"
    return Fact(label, f"{peer.speedup:.2f}\N{MULTIPLICATION SIGN}", "its speed", tuple(notes), share)


def _peer_facts(contest: Contest) -> list[Fact]:
    if contest.peers:
        fastest_first = sorted(contest.peers, key=lambda peer: (peer.speedup is None, peer.speedup))
        return [_peer_fact(contest.scale, peer) for peer in fastest_first]
    when = "at the end of a search" if contest.best.study.gpu else "only on a GPU"
    return [Fact("Peers", "not raced", notes=(f"Other libraries' kernels are raced {when}.",))]


def _date_fact(contest: Contest) -> Fact:
    study, (day, _, time) = contest.best.study, contest.tried[0].last_at.partition("T")
    versions = f"driver {study.driver}, " * bool(study.driver) + f"DSL {study.dsl_version}"
    return Fact("Measured on" if study.gpu else "Modelled on", day, notes=(f"at {time[:5]} UTC", versions))


def answer(contest: Contest, explanation: Explanation | None) -> Section:
    study, best = contest.scale.study, contest.best
    title = names.short_name(study.problem)
    if not contest.passed:
        note = f"No variant has passed, of {len(contest.variants)} tried for {study.problem}"
        return Section(title, note, anchor="best")
    among = f"The best of {len(contest.variants):,} variants" if contest.variants[1:] else "The only variant tried"
    note = f"{among} for {study.problem}"
    facts = [speed_fact("Best speed", contest.scale, best), *_peer_facts(contest), _date_fact(contest)]
    unconfirmed = "No final race has confirmed this winner yet, so its speed is one trial's raw reading."
    remarks = [
        unconfirmed if study.gpu and not best.finalist else None,
        best.detail and f"Warning: {best.detail}.",
        knobs.summary(contest.worths) if contest.worths else None,
        explanation and why.summary(explanation),
        *(f"{caveat}." for caveat in caveats_of(study.arch, best.config) if not study.family),
    ]
    kept = [remark for remark in remarks if remark]
    return Section(title, note, [], [config_table(best)], anchor="best", facts=facts, remarks=kept, config=best.config)
