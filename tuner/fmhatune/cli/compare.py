"""`tune compare`: whether B is slower than A."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.compare.comparison import HEADINGS, Comparison, Report
from fmhatune.errors import UsageError
from fmhatune.host.paths import is_sqlite, replacing, require_writable
from fmhatune.records import TIMINGS
from fmhatune.workload import parsing

if TYPE_CHECKING:
    from fmhatune.compare.unpaired import Side

_SIDE = "A bundle, a database, or a label in --db."


def _is_file(name: str) -> bool:
    return os.path.isfile(name)  # noqa: PTH113  A label may be too long for Path.is_file.


def _bundles(shape: Shape, names: list[str], timing: str, knobs: tuple[Any, Any], effect: float) -> list[Comparison]:
    from fmhatune.build.bundle import Bundle
    from fmhatune.compare.paired import compare_bundles
    from fmhatune.search.context import TuningContext

    old, new = (Bundle(Path(name)) for name in names)
    problems = shape.problems() if shape.given else [problem for problem in new.problems if problem in old.problems]
    with (
        TuningContext.on(old, shape.arch, timing) as a,
        TuningContext(new, new.resolve_arch(a.arch), a.gpu, timing) as b,
    ):
        return compare_bundles(a, b, problems, *knobs, effect)


def _side(shape: Shape, name: str, db: Path, timing: str | None) -> "Side":
    from fmhatune.compare.unpaired import Side
    from fmhatune.store.results import Store

    filters: dict[str, Any] = {key: [value] for key, value in (("arch", shape.only_arch), ("timing", timing)) if value}
    filters |= {} if shape.named else shape.filters()
    if _is_file(name):
        return Side(name, Store(name), filters)
    return Side(name, Store(db), filters | {"label": [parsing.label(name)]})


@with_shape
def compare(
    shape: Shape,
    a: Annotated[str, Argument(metavar="A", help=f"The old. {_SIDE}")],
    b: Annotated[str, Argument(metavar="B", help=f"The new. {_SIDE}")],
    min_effect: Annotated[float, Option(metavar="PERCENT", help="The smallest difference that counts.")] = 1.0,
    timing: Annotated[str | None, Option(metavar="sustained|rested", help="How to time, or which results.")] = None,
    settings: options.Set = None,
    config: options.Pin = None,
    out: Annotated[list[Path] | None, Option(metavar="FILE", help="Write .md or .json. Repeatable.")] = None,
    db: options.Db = options.DEFAULT_DB,
    as_json: options.Json = False,
) -> None:
    """Say for each shape whether B is faster than A, the same, or slower. Exits 1 on a regression or a wrong output."""
    if not 0 <= min_effect <= 100:
        raise UsageError(f"--min-effect takes a percentage from 0 to 100, not {min_effect}")
    if timing not in (None, *TIMINGS):
        raise UsageError(f"timing {timing!r} is not known: use {' or '.join(TIMINGS)}")
    for path in out or ():
        if path.suffix.lower() not in (".md", ".json"):
            raise UsageError(f"--out takes a name that ends in .md or .json, not {path}")
        require_writable(path)
    effect, bundles = min_effect / 100, [name for name in (a, b) if _is_file(name) and not is_sqlite(Path(name))]
    if len(bundles) == 2:
        shapes = _bundles(shape, bundles, timing or "sustained", options.knob_flags(settings, config), effect)
    elif bundles:
        raise UsageError(f"{bundles[0]} is no database, and a bundle can be compared only with another bundle file")
    elif settings or config:
        raise UsageError("--set and --config choose among the variants of bundles, not among stored results")
    else:
        from fmhatune.compare.unpaired import compare_stored

        problems = shape.problems() if shape.named else []
        shapes = compare_stored(_side(shape, a, db, timing), _side(shape, b, db, timing), problems, effect)
    _present(Report(a, b, bool(bundles), effect, shapes), out or [], as_json)


def _present(report: Report, files: list[Path], as_json: bool) -> None:
    for path in files:
        text = report.markdown() if path.suffix.lower() == ".md" else json.dumps(report.to_json(), indent=2) + "\n"
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8", errors="replace")
    if as_json:
        output.emit(report.to_json())
    else:
        output.say(report.method)
        output.table(HEADINGS, [shape.cells() for shape in report.shapes])
    if report.against:
        output.against(f"B is slower or wrong on {len(report.against)} of {len(report.shapes)} shape(s)")
