"""`tune explain`: how fast a variant is and why, by the timing model."""

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import UNITS, Explanation
from fmhatune.host.paths import replacing, require_writable
from fmhatune.operations import flops_of
from fmhatune.records import Variant
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

if TYPE_CHECKING:
    from fmhatune.build.provider import KernelProvider
    from fmhatune.emulator.clock import Timing
    from fmhatune.store.results import Filters

_OURS, _FA4 = "ours", "fa4"
_IDLE = 0.005


@with_shape
def explain(
    shape: Shape,
    settings: options.Set = None,
    config: options.Pin = None,
    peer: Annotated[str | None, Option(metavar="fa4", help="Explain FlashAttention-4's kernel too.")] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline that Perfetto opens.")] = None,
    code: Annotated[Path | None, Option(metavar="DIR", help="Write the PTX, the cubin and the SASS.")] = None,
    keep: Annotated[bool, Option("--store", help="Keep it with the variant's results, for the views.")] = False,
    bundle: options.BundleFile = None,
    family: options.FamilyFile = None,
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Say what limits the best stored variant, or a pinned one, by the timing model. Needs no GPU."""
    problem, given = shape.problem(), options.one_variant(settings, config)
    if peer not in (None, _FA4):
        raise UsageError(f"--peer takes {_FA4}, not {peer!r}: the model needs a peer's PTX")
    if trace:
        require_writable(trace)
    if code:
        code.mkdir(parents=True, exist_ok=True)

    from fmhatune.build.provider import open_provider
    from fmhatune.emulator.clock import machine_for
    from fmhatune.estimate import listings, modelled
    from fmhatune.store.results import about

    with closing(open_provider(bundle, 1, family)) as provider:
        arch = provider.resolve_arch(shape.arch)
        artifact = provider.fetch(Variant(arch, problem.spec, _choose(provider, arch, problem, given, db)))
        if artifact.error:
            output.against(f"the variant does not build: {artifact.error}")
        fa4 = _fetch_fa4(provider, arch, problem) if peer else None
        timings = {_OURS: modelled.time_ours(artifact.folder, problem)}
        if fa4:
            timings[_FA4] = modelled.time_fa4(fa4, problem, machine_for(arch))
        hashes = provider.source_hashes(arch, artifact.variant.generator)
        studies = {**about([problem]), "arch": [arch], "source_hash": hashes, "family": [provider.family_name]}
        if code and provider.compiles:
            listings.write_with_source_lines(artifact, family, code)
        elif code:
            listings.write_listings(artifact.folder, code, "kernel")
            output.note("a bundle's kernels carry no source lines")
        if code and fa4:
            listings.write_listings(fa4, code, _FA4)
    if trace:
        _write_trace(timings, trace)

    found = {name: modelled.explanation_of(each) for name, each in timings.items()}
    chosen = dict(artifact.variant.config)
    if keep:
        _keep(found[_OURS], studies, chosen, db)
    if as_json:
        peers = [{"name": name, **each.to_json()} for name, each in found.items() if name != _OURS]
        subject = {"problem": problem.to_json(), "arch": arch, "config": chosen}
        output.emit({**subject, **found[_OURS].to_json(), "peers": peers})
    else:
        output.say(f"{problem} on {arch}, with {output.knobs(chosen)}")
        _show(problem, found)


def _choose(provider: "KernelProvider", arch: str, problem: Problem, given: dict[str, Any], db: Path) -> Config:
    """The pinned variant; or else the problem's best stored one that can still be had; or else the untuned one."""
    if not given and db.exists():
        from fmhatune.store.choose import best_for
        from fmhatune.store.results import Store

        filters: dict[str, Any] = {"arch": [arch], "family": [provider.family_name]}
        for best in best_for(Store(db), [problem], filters, None):
            if provider.offers(Variant(arch, problem.spec, best.config)):
                return best.config
    return provider.complete_for(arch, problem, given)


def _keep(explanation: Explanation, studies: "Filters", config: Config, db: Path) -> None:
    from fmhatune.store.results import Store

    store = Store(db)
    if not (results := [each for each in store.results(studies) if each.config == config and each.status == "ok"]):
        raise UsageError(f"{db} has no result of this variant that passed with today's kernel: run `tune fmha` first")
    for result in results:
        store.add_explanation(result, explanation)


def _fetch_fa4(provider: "KernelProvider", arch: str, problem: Problem) -> Path:
    if not provider.compiles:
        raise UsageError("a bundle lacks the PTX of FlashAttention-4: leave out --bundle or --peer")
    if (folder := provider.fetch_fa4(arch, problem)) is None:
        raise UsageError("--peer fa4 needs `pip install 'fmhatune[fa4]'`, and a forward problem")
    return folder


def _write_trace(timings: dict[str, list["Timing"]], path: Path) -> None:
    from fmhatune.emulator.clock import trace_events

    launches = [
        (name + f", launch {number}" * (len(each) > 1), timing)
        for name, each in timings.items()
        for number, timing in enumerate(each, 1)
    ]
    events = [
        event for number, (name, timing) in enumerate(launches, 1) for event in trace_events(timing, name, number)
    ]
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))


def _show(problem: Problem, found: dict[str, Explanation]) -> None:
    kernels = list(found.values())
    rows: list[list[str]] = [
        ["modelled time (us)", *(f"{each.modelled_us:,.1f}" for each in kernels)],
        ["modelled TFLOP/s", *(f"{flops_of(problem) / each.modelled_us / 1e6:,.0f}" for each in kernels)],
        ["cycles of a step", *(f"{each.cycles_per_step:,.0f}" for each in kernels)],
    ]
    for unit, name in UNITS.items():
        if any(each.busy[unit] >= _IDLE for each in kernels):
            rows.append([f"busy: {name} ({unit})", *(f"{each.busy[unit]:.0%}" for each in kernels)])
    output.table(["", *(f">{name}" for name in found)], rows)
    for name, each in found.items():
        output.say()
        output.say(f"{name}: {each.verdict}.")
        output.table(
            [">cycles", "the critical chain of a step"], [(f"{part.cycles:,.0f}", part) for part in each.chain]
        )
    output.say()
    output.say(kernels[0].label)
