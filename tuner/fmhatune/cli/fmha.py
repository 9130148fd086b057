"""`tune fmha`: the search."""

import shlex
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fmhatune.catalog.families import caveats_of
from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.estimate.explanation import CHECKED
from fmhatune.records import PeerResult, Result, Study
from fmhatune.workload import parsing

if TYPE_CHECKING:
    from fmhatune.search.loop import Outcome

_SHOWN = 8


@with_shape
def fmha(
    shape: Shape,
    trials: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Distinct variants, stored ones included. Default: 64, or 16 with no GPU."),
    ] = None,
    time: Annotated[str | None, Option(metavar="10m", help="Start no trial after this long on a problem.")] = None,
    until_settled: Annotated[
        bool, Option("--until-settled", help="Stop once more trials are unlikely to help.")
    ] = False,
    timeout: options.Timeout = "60s",
    seed: options.Seed = 0,
    timing: options.Timing = "sustained",
    settings: options.Set = None,
    config: options.Pin = None,
    bundle: options.BundleFile = None,
    family: options.FamilyFile = None,
    peers: options.Peers = None,
    label: Annotated[str | None, Option(metavar="TEXT", help="Keep these results apart under a name.")] = None,
    db: options.Db = options.DEFAULT_DB,
    jobs: options.Jobs = None,
    devices: Annotated[str | None, Option(metavar="0,1|all", help="Use these GPUs. Default: the first.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Build and time on a Ray cluster.")] = None,
    as_json: options.Json = False,
) -> None:
    """Search: build variants, check each, time it, and store the results."""
    problems, label, (narrowing, pinned) = shape.problems(), parsing.label(label), options.knob_flags(settings, config)
    seconds = None if time is None else parsing.seconds(time)
    patience = parsing.seconds(timeout, "--timeout")

    from fmhatune.peers.own import own_peers
    from fmhatune.search.campaign import Campaign, TuningOptions, tuning_contexts
    from fmhatune.search.loop import Budget
    from fmhatune.store.results import Store

    campaign = Campaign(Store(db), problems, Budget(trials, seconds, until_settled), narrowing, pinned, label, seed)
    tuning = TuningOptions(shape.arch, timing, bundle, family, jobs, patience, devices, ray, own_peers(peers, db))
    # Ray reports a lost node on standard output.
    with (
        redirect_stdout(sys.stderr if as_json else sys.stdout),
        tuning_contexts(tuning) as contexts,
        output.progress() as step,
    ):
        outcomes = campaign.run(
            contexts,
            watch=lambda result, *count: step(
                f"{result.study.problem}: " * (len(problems) > 1) + output.trial(result), *count
            ),
            started=lambda study: output.remark(f"{study.problem} on {output.where(study)}"),
            finished=(lambda _: None) if as_json else _show,
        )
    if as_json:
        output.emit(output.one_or_all([{**o.to_json(), "weight": shape.mix[o.study.problem]} for o in outcomes]))
    else:
        for start in range(0, len(outcomes), len(problems)):  # a model of card at a time
            output.weighted(shape.mix, [(each.best, each.peers) for each in outcomes[start : start + len(problems)]])
    if outcomes[0].study.gpu is None:
        _say_how_to_measure(shape, outcomes[0].study, family)
    for outcome in outcomes:
        if outcome.best is None:
            output.against(f"no variant passed for {outcome.study.problem}: {outcome.trials[0].detail}")


def _show(outcome: "Outcome") -> None:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in outcome.trials).items())
    output.say(f"{outcome.study.problem} on {output.where(outcome.study)}")
    output.say(f"{len(outcome.trials)} variants, {outcome.new} of them new: {counts}")
    if (best := outcome.best) is None:
        return
    output.say(f"best: {output.speed(best)} with {output.knobs(best.config)}")
    if best.standing:
        output.say(f"      {output.confidence(best)}")
    if best.detail:
        output.say(f"warning: {best.detail}")
    for caveat in caveats_of(outcome.study.arch, best.config):
        output.say(f"note: {caveat}")
    top = sorted((trial for trial in outcome.trials if trial.status == "ok"), key=lambda trial: trial.rank)[:_SHOWN]
    unlike = [output.knobs(t.config, unlike=best.config) + " (tied)" * (t in outcome.tied) or "(the best)" for t in top]
    number = output.number
    if outcome.study.gpu is None:
        rows = [(number(t.estimated_tflops, ".0f"), number(t.rel_error, ".4f"), t.resources.spill_bytes) for t in top]
        headings = [">estimated TFLOP/s", ">error", ">spill bytes", "unlike the best in"]
        output.table(headings, [(*row, knobs) for row, knobs in zip(rows, unlike, strict=True)])
        return
    finalists = [(trial, knobs) for trial, knobs in zip(top, unlike, strict=True) if trial.finalist or trial is best]
    ours = [_row("ours", trial, knobs, best) for trial, knobs in finalists]
    peers = [_row(peer.name, peer, output.versus(peer), best) for peer in outcome.peers]
    rates = [">GB/s", ">of bandwidth"] if best.memory_bound else [">TFLOP/s"]
    output.table(["kernel", *rates, ">time (us)", ">error", ""], ours + peers)


def _row(name: str, who: Result | PeerResult, note: str, best: Result) -> list[str | None]:
    number, bandwidth = output.number, best.read_gb_per_s
    rates = [number(who.tflops)]
    if best.memory_bound:
        rates = [number(who.gb_per_s, ".0f"), number(who.gb_per_s and bandwidth and who.gb_per_s / bandwidth, ".0%")]
    return [name, *rates, number(who.time_us), number(who.rel_error, ".4f"), note]


def _say_how_to_measure(shape: Shape, study: Study, family: Path | None) -> None:
    words = replace(shape, arch=study.arch).words()
    output.remark(f"Nothing was timed: this machine has no {study.arch} GPU. The kernels were compiled and emulated,")
    output.remark("and any speeds above are estimates from the timing model, which `tune explain` gives reasons for.")
    output.remark(f"That model is {CHECKED[study.arch]}. To measure them:")
    building = [*words, "--family", str(family)] if family else words
    output.remark(f"  here:             tune build {shlex.join(building)} --out kernels.bundle")
    output.remark(f"  on the GPU host:  tune fmha {shlex.join(words)} --bundle kernels.bundle")
