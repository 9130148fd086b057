"""`tune qualify`: everything worth learning on a new card."""

from contextlib import closing, suppress
from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Exit, Option

from fmhatune.catalog.families import ARCHS
from fmhatune.catalog.space import Narrowing
from fmhatune.cli import options, output
from fmhatune.errors import UsageError
from fmhatune.host.paths import require_writable
from fmhatune.workload import parsing

_ARCHIVE, _BUNDLE = Path("qualify.tar.gz"), Path("qualify.bundle")
_TRIALS, _BUNDLED = 256, 48


def qualify(
    time: Annotated[str, Option(metavar="45m", help="It has ended, with its archive written, by then.")] = "45m",
    out: Annotated[
        Path | None, Option(metavar="FILE", help=f"The archive, or the bundle. Default: {_ARCHIVE}, or {_BUNDLE}.")
    ] = None,
    build: Annotated[bool, Option("--build", help="Only compile its kernels into a bundle. Needs no GPU.")] = False,
    bundle: options.BundleFile = None,
    arch: Annotated[str, Option(metavar="|".join(("auto", *ARCHS)), help="Default: the GPUs'.")] = "auto",
    devices: Annotated[str, Option(metavar="0,1|all", help="Use these GPUs.")] = "all",
    trials: Annotated[
        int | None,
        Option(min=1, metavar="N", help=f"For each problem, at most. Default: {_TRIALS}, or {_BUNDLED} in a bundle."),
    ] = None,
    timeout: Annotated[
        str, Option(metavar="30s", help="A variant's time on the GPU, beyond what its work needs.")
    ] = "30s",
    settings: options.Set = None,
    jobs: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Builds at once. Default: one a core, up to 64.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Learn all that is worth learning on a new card, most valuable first, and write one archive."""
    started, narrowing = monotonic(), parsing.narrowing(settings)
    seconds, patience = parsing.seconds(time), parsing.seconds(timeout, "--timeout")
    if build and bundle:
        raise UsageError("--build writes a bundle and --bundle reads one: give --out to --build")
    if build:
        _build(out or _BUNDLE, arch, narrowing, trials or _BUNDLED, jobs, as_json)
        return

    from fmhatune.qualify import run
    from fmhatune.qualify.summary import summary

    out = out or _ARCHIVE
    chosen = run.QualifyOptions(
        out, seconds, started, trials or _TRIALS, arch, devices, bundle, narrowing, jobs, patience
    )
    journal = run.qualify(chosen, _progress)
    if as_json:
        output.emit({"archive": str(out), **journal})
    else:
        for line in summary(journal).splitlines():
            output.say(line)
    output.remark(f"wrote {out}: send it back whole, or add it to a database with `tune merge`")
    last = [*journal["runs"].values()][-1]
    if last["ending"] == "no card left":
        raise UsageError(f"no card is left: {last['cards'][0]['error']}")
    if journal["failures"] or not journal["cells"] or any(step["errors"] for step in last["steps"]):
        raise Exit(1)


def _progress(line: str) -> None:
    with suppress(OSError):  # The run goes on if its terminal or its pipe has gone.
        output.remark(line)


def _build(out: Path, arch: str, narrowing: Narrowing, trials: int, jobs: int | None, as_json: bool) -> None:
    from fmhatune.build.bundle import write_bundle
    from fmhatune.build.provider import fetch_all, open_provider
    from fmhatune.qualify.bundling import fa4_for_the_grid, variants_to_bundle
    from fmhatune.qualify.problems import GRID

    require_writable(out)
    with closing(open_provider(jobs=jobs)) as provider:
        arch = provider.resolve_arch(arch)
        output.remark(f"choosing the kernels for {arch}")
        variants = variants_to_bundle(provider, arch, narrowing, trials)
        artifacts = []
        with output.progress() as step:
            for artifact in fetch_all(provider, variants):
                artifacts.append(artifact)
                step(f"{artifact.variant.spec} {artifact.error or ''}", len(artifacts), len(variants))
        if not (built := sum(not artifact.error for artifact in artifacts)):
            output.against(f"no variant compiled: {artifacts[0].error}")
        fa4 = fa4_for_the_grid(provider, arch, output.remark)
        write_bundle(out, provider, artifacts, fa4, GRID)
    if as_json:
        output.emit(
            {"bundle": str(out), "arch": arch, "built": built, "failed": len(artifacts) - built, "fa4": len(fa4)}
        )
    else:
        output.say(f"wrote {out}: {built} of {len(artifacts)} {arch} kernels, and FA4 for {len(fa4)} problems")
