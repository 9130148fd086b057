"""`tune best`, `query`, `export` and `merge`: the database, with no need of a GPU."""

import itertools
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from fmhatune.catalog.families import caveats_of
from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.host.paths import require_writable
from fmhatune.records import TIMINGS, Result, Status
from fmhatune.workload import parsing


def _filters(arch: str | None, timing: str | None, label: str | None) -> dict[str, list[Any]]:
    if timing not in (None, *TIMINGS):
        raise UsageError(f"timing {timing!r} is not known: use {' or '.join(TIMINGS)}")
    wanted = {"arch": arch, "timing": timing, "label": parsing.label(label)}
    return {name: [value] for name, value in wanted.items() if value}


def _best(
    shape: Shape, db: Path, timing: str | None, label: str | None, gpu: str | None, family: Path | None
) -> list[Result]:
    """The best result of each problem that the flags name, or of every stored problem if they name none."""
    from fmhatune.store.browse import studies
    from fmhatune.store.choose import best_for, measured_elsewhere
    from fmhatune.store.results import Store

    problems, arch = shape.problems() if shape.given else [], shape.only_arch or machine.gpu_arch()
    store, filters = Store(db), {**_filters(arch, timing, label), "family": [family and family.stem]}
    best = best_for(store, set(problems), filters, gpu)
    answered = {result.study.problem for result in best}
    missing = [problem for problem in problems if problem not in answered]
    if missing or not best:
        what = f"no {f'{arch} ' if arch else ''}result that passed{f' for {missing[0]}' if missing else ''}"
        output.against(f"{db} {f'has {what}' if db.exists() else 'does not exist'}: run `tune fmha` first")
    for reason in dict.fromkeys(result.stale for result in best if result.stale):
        output.remark(f"warning: stale result, so tune again ({reason})")
    if best[0].evidence != "measured":
        _point_to(measured_elsewhere(store, set(problems), filters, best[0].study.arch), db)
    elif not (problems or gpu):
        cards = {study.gpu for study in studies(store) if study.gpu and study.arch == best[0].study.arch}
        if others := sorted(cards - {best[0].study.gpu}):
            output.note(f"{db} also holds results of the {' and the '.join(others)}: pass --gpu to choose a card")
    return best


def _point_to(measured: list[Result], db: Path) -> None:
    """Says how to get the measurements that an estimate would hide."""
    if measured:
        arch, gpu = measured[-1].study.arch, measured[-1].study.gpu
        output.note(f"this is an estimate, and {db} holds measurements for {arch} ({gpu}): pass --arch {arch} for them")


@with_shape
def best(
    shape: Shape,
    timing: options.OnlyTiming = None,
    label: options.OnlyLabel = None,
    gpu: options.OnlyGpu = None,
    family: options.OnlyFamily = None,
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Show the best stored result for a problem."""
    shape.problems()
    found = _best(shape, db, timing, label, gpu, family)
    if as_json:
        output.emit(output.one_or_all([result.to_json() for result in found]))
        return
    for result in found:
        output.describe(result)


@with_shape
def query(
    shape: Shape,
    settings: options.Set = None,
    status: Annotated[str | None, Option(metavar="ok|wrong|...", help="Only results with this status.")] = None,
    timing: options.OnlyTiming = None,
    label: options.OnlyLabel = None,
    gpu: options.OnlyGpu = None,
    family: options.OnlyFamily = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="At most this many.")] = None,
    db: options.Db = options.DEFAULT_DB,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, with a column for each knob.")] = False,
    as_json: options.Json = False,
) -> None:
    """List stored results, failures included. Each problem flag that is given is a filter."""
    from fmhatune.store.flatten import write_csv
    from fmhatune.store.listing import listed
    from fmhatune.store.results import Store

    if as_csv and as_json:
        raise UsageError("--csv and --json cannot both be given")
    if status not in (None, *get_args(Status)):
        raise UsageError(f"status {status!r} is not known: use {', '.join(get_args(Status))}")
    problems, knobs = shape.mix if shape.named else (), parsing.narrowing(settings)
    filters = _filters(shape.only_arch, timing, label) | ({"family": [family.stem]} if family else {})
    filters |= {} if shape.named else shape.filters()
    results = listed(Store(db), filters, problems=problems, gpu=gpu, status=status, knobs=knobs, limit=limit)
    if not db.exists():
        output.remark(f"{db} does not exist")
    if as_json:
        output.emit([result.to_json() for result in results])
    elif as_csv:
        write_csv(results, sys.stdout)
    else:
        _show(results)


def _rate(result: Result) -> float | None:
    if not result.study.gpu:
        return result.estimated_tflops
    return result.gb_per_s if result.memory_bound else result.tflops


def _show(results: list[Result]) -> None:
    if not results:
        output.say("no results")
    for study, group in itertools.groupby(results, lambda result: result.study):
        members = list(group)
        notes = {"family": study.family, "label": study.label, "stale by": members[0].stale}
        output.say(
            ", ".join([f"{study.problem} on {output.where(study)}", *(f"{k} {v}" for k, v in notes.items() if v)])
        )
        first = members[0]
        output.say(f"the first has {output.knobs(first.config)}")
        rows = [
            (
                result.status,
                output.number(_rate(result)),
                "final" if result.finalist else "trial" if result.time_us else result.evidence,
                output.number(result.rel_error, ".4f"),
                output.knobs(result.config, unlike=first.config),
            )
            for result in members
        ]
        speed = ">estimated TFLOP/s" if not study.gpu else ">GB/s" if first.memory_bound else ">TFLOP/s"
        output.table(["status", speed, "from", ">error", "unlike the first in"], rows)


@with_shape
def export(
    shape: Shape,
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: configs/, named after the card.")] = None,
    with_kernels: Annotated[bool, Option("--with-kernels", help="Put their compiled code beside it.")] = False,
    bundle: options.BundleFile = None,
    timing: options.OnlyTiming = None,
    label: options.OnlyLabel = None,
    gpu: options.OnlyGpu = None,
    family: options.OnlyFamily = None,
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Write a table of the best configs for some problems, or for all that are stored, as JSON."""
    from fmhatune.build.provider import open_provider
    from fmhatune.deploy import export as exporting
    from fmhatune.store.results import Store

    if out:
        require_writable(out)
    found = exporting.of_one_source(every := _best(shape, db, timing, label, gpu, family))
    if len(found) < len(every):
        output.remark(f"warning: left out {len(every) - len(found)} problem(s) that were tuned with other kernels")
    document, out = exporting.document(Store(db), found), out or exporting.default_path(found, whole=not shape.given)
    if with_kernels:
        with closing(open_provider(bundle, family=None if bundle else family)) as provider:
            exporting.add_kernels(document, provider, out)
    if kept := exporting.write(out, document):
        output.remark(f"warning: {kept}")
    for caveat in dict.fromkeys(text for best in found for text in caveats_of(best.study.arch, best.config)):
        output.remark(f"note: {caveat}")
    estimated = "" if found[0].study.gpu else ": ranked by estimates, not measured"
    summary = f"wrote {out}: the best of {len(found)} problem(s) on {output.where(found[0].study)}{estimated}"
    (output.remark if as_json else output.say)(summary)
    if as_json:
        output.emit(document)


def merge(
    sources: Annotated[list[Path], Argument(metavar="DB...", help="Databases, or archives from `tune qualify`.")],
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Add other databases to this one. Merging the same one again adds nothing."""
    from fmhatune.qualify.archive import as_databases
    from fmhatune.store import merge as merging

    with as_databases(sources) as databases:
        added = merging.merge(db, databases)
    if as_json:
        output.emit({"db": str(db), "added": added})
    else:
        output.say(f"added {added} results to {db}")
