"""`tune space`, `tune build` and `tune check`: variants before any timing."""

import itertools
import pickle
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Exit, Option

from fmhatune.catalog.families import families_of, family_of
from fmhatune.catalog.space import Narrowing, Point, Space, complete, generators_for, of_each_generator, pin, spell
from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.host.paths import require_writable
from fmhatune.records import Variant, config_key
from fmhatune_kernels.family import Config, Knob, Value, generator_of
from fmhatune_kernels.problem import Problem, Spec

if TYPE_CHECKING:
    from fmhatune.build.provider import KernelProvider

_BUNDLED = 64


class _Listing(NamedTuple):
    """What `tune space` says of one family for one spec. `points` are the configs to list."""

    meanings: list[str]
    knobs: dict[str, tuple[Value, ...]]
    default: Config | None
    legal: int
    rejected: Counter[str]
    points: list[Point]

    def configs(self) -> list[Config]:
        return [dict(zip(self.knobs, point, strict=True)) for point in self.points]


def _meaning(knob: Knob) -> str:
    return ". ".join([knob.meaning, *(f"{spell(value)!r} {text}" for value, text in knob.caveats)])


@with_shape
def space(
    shape: Shape,
    settings: options.Set = None,
    config: options.Pin = None,
    sample: Annotated[int | None, Option(min=0, metavar="N", help="List N legal configs, at random.")] = None,
    seed: options.Seed = 0,
    file: Annotated[Path | None, Option("--family", metavar="FILE.py", help="Your own generator.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the knobs, the legal configs, and why the others are not. Compiles nothing."""
    problems, arch = shape.problems(), machine.resolve_arch(shape.arch, file)
    families = families_of(arch, file)
    narrowing, given = options.knob_flags(settings, config)

    def listing(spec: Spec, generator: str, narrowing: Narrowing) -> _Listing:
        family = family_of(arch, generator, file)
        found = Space.of(family, spec, narrowing)
        if sample is None:
            points = found.points if as_json else []
        else:
            points = list(map(found.point, found.sample(sample, seed)))
        meanings, default = list(map(_meaning, family.knobs)), found.default if found else None
        return _Listing(meanings, found.knobs, default, len(found), found.rejected, points)

    def listings(spec: Spec) -> list[_Listing]:
        pinned = {} if given is None else pin(complete(families, spec, given))
        return list(of_each_generator(generators_for(families, spec), pinned | narrowing, partial(listing, spec)))

    def is_suited(found: _Listing, problem: Problem) -> bool:
        suits = family_of(arch, generator_of({name: values[0] for name, values in found.knobs.items()}), file).suits
        return suits is None or suits(problem)

    # Every spec is worked out first, so that an error comes before any output. They wait on disk, not in memory.
    with tempfile.TemporaryFile() as spool:
        offsets = {}
        for spec in dict.fromkeys(problem.spec for problem in problems):
            offsets[spec] = spool.tell()
            pickle.dump(listings(spec), spool)

        def listings_of(problem: Problem) -> list[_Listing]:
            spool.seek(offsets[problem.spec])
            found: list[_Listing] = pickle.load(spool)
            return [each for each in found if is_suited(each, problem)] or found

        if as_json:
            output.emit_each((_space_json(problem, arch, listings_of(problem)) for problem in problems), len(problems))
        else:
            for problem in problems:
                for found in listings_of(problem):
                    _show_space(problem, arch, found)


def _space_json(problem: Problem, arch: str, listings: list[_Listing]) -> dict[str, Any]:
    """The first family's space. Those of the families that compete with it are its `rivals`."""
    first, *rivals = (
        {"knobs": each.knobs, "default": each.default, "legal": each.legal, "rejected": each.rejected}
        | {"configs": each.configs()}
        for each in listings
    )
    return {"problem": problem.to_json(), "arch": arch, **first, **({"rivals": rivals} if rivals else {})}


def _show_space(problem: Problem, arch: str, found: _Listing) -> None:
    output.say(f"{problem} on {arch}")
    output.table(
        ["knob", "default", "values", "meaning"],
        [
            (name, spell(found.default[name]) if found.default else None, " ".join(map(spell, values)), meaning)
            for meaning, (name, values) in zip(found.meanings, found.knobs.items(), strict=True)
        ],
    )
    output.say()
    output.table([">configs", ""], [(found.legal, "legal"), *((n, why) for why, n in found.rejected.most_common())])
    for config in found.configs():
        output.say(output.knobs(config))


@with_shape
def build(
    shape: Shape,
    out: Annotated[Path, Option(metavar="FILE", help="The bundle to write.")],
    trials: Annotated[int | None, Option(min=1, metavar="N", help="Variants for each problem. Default: 64.")] = None,
    everything: Annotated[bool, Option("--all", help="Every legal variant. Narrow the knobs first.")] = False,
    settings: options.Set = None,
    config: options.Pin = None,
    seed: options.Seed = 0,
    db: Annotated[
        Path, Option(metavar="PATH", help="Its best configs for the problems go in too.")
    ] = options.DEFAULT_DB,
    family: options.FamilyFile = None,
    jobs: options.Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Compile variants into a bundle, for a GPU host that has no compiler."""
    problems, (narrowing, given) = shape.problems(), options.knob_flags(settings, config)
    if everything and trials:
        raise UsageError("--all and --trials cannot both be given")
    require_writable(out)

    from contextlib import closing

    from fmhatune.build.bundle import write_bundle
    from fmhatune.build.provider import fetch_all, open_provider
    from fmhatune.estimate.analytic import prior_for
    from fmhatune.store.choose import nearest_winners
    from fmhatune.store.results import Store

    store, artifacts = Store(db), []
    with closing(open_provider(jobs=jobs, family=family)) as provider:
        arch, variants = provider.resolve_arch(shape.arch), []
        for spec in dict.fromkeys(problem.spec for problem in problems):
            alike = [problem for problem in problems if problem.spec == spec]
            bests = store.bests({"arch": [arch], "hd": [spec.hd], "family": [provider.family_name]})
            known = [winner.config for problem in alike for winner in nearest_winners(bests, problem)[:1]]
            known += [provider.complete_for(arch, problem, {}) for problem in alike]
            spaces = provider.spaces(arch, spec, narrowing, given)
            suited = (space for problem in alike for space in provider.suited(arch, problem, spaces))
            for found in {config_key(space.centre): space for space in suited}.values():
                prior = prior_for(provider.family(arch, found.generator), alike[len(alike) // 2])
                chosen = itertools.islice(found.spread(seed, known, prior), None if everything else trials or _BUNDLED)
                variants += [variant for each in chosen if (variant := Variant(arch, spec, each)) not in variants]
        for problem in problems:
            output.remark(f"{problem} for {arch}")
        if shape.arch == "auto" and not family and not machine.gpu_arch():
            output.remark(f"there is no GPU here, so the bundle is for {arch}: for an H100 or H200, pass --arch sm90")
        with output.progress() as step:
            for artifact in fetch_all(provider, variants):
                artifacts.append(artifact)
                step(f"{output.knobs(artifact.variant.config)} {artifact.error or ''}", len(artifacts), len(variants))
        if not (built := sum(not artifact.error for artifact in artifacts)):
            output.against(f"no variant compiled: {artifacts[0].error}")
        write_bundle(out, provider, artifacts, fa4 := _fa4(provider, arch, problems), problems)
    summary = {"bundle": str(out), "arch": arch, "built": built, "failed": len(artifacts) - built, "fa4": len(fa4)}
    if as_json:
        output.emit({**summary, "bytes": out.stat().st_size, "variants": [each.to_json() for each in artifacts]})
    else:
        output.say(
            f"wrote {out}: {built} {arch} kernels, {summary['failed']} failed, {out.stat().st_size / 1e6:.1f} MB"
        )


def _fa4(provider: "KernelProvider", arch: str, problems: list[Problem]) -> dict[tuple[str, Problem], Path]:
    folders = {}
    for problem in problems:
        try:
            if folder := provider.fetch_fa4(arch, problem):
                folders[arch, problem] = folder
        except UsageError as error:
            output.remark(f"the bundle goes without FlashAttention-4 for {problem}: {error}")
    return folders


@with_shape
def check(
    shape: Shape,
    settings: options.Set = None,
    config: options.Pin = None,
    bundle: options.BundleFile = None,
    family: options.FamilyFile = None,
    emulate: Annotated[bool, Option("--emulate", help="Use the emulator even if there is a GPU.")] = False,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Also write the problem's launch folder.")] = None,
    db: Annotated[Path | None, Option(hidden=True)] = None,
    as_json: options.Json = False,
) -> None:
    """Put one variant through the gate, on the GPU or in the emulator. Stores nothing."""
    problem, given = shape.problem(), options.one_variant(settings, config)

    from fmhatune.search.context import TuningContext

    with TuningContext.open(shape.arch, bundle, emulate=emulate, family=family) as context:
        prepared = context.prepare(problem, context.provider.complete_for(context.arch, problem, given)).result()
        if dump:
            context.dump(problem, prepared, dump)
        result = context.check(context.study(problem, None, prepared.artifact.variant.generator), prepared)
    if as_json:
        output.emit(result.to_json())
    else:
        output.describe(result)
    if result.status != "ok":
        raise Exit(1)
