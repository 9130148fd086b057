"""`tune precompile`: kernels for the cache, so that a program's first calls do not wait."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fmhatune.cli import options, output
from fmhatune.cli.problem_flags import Shape, with_shape
from fmhatune.host.paths import cache_dir


@with_shape
def precompile(
    shape: Shape,
    table: Annotated[Path | None, Option(metavar="FILE", help="The export that the program loads.")] = None,
    jobs: options.Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Compile the kernels that calls of these shapes will take, into the cache. Needs no GPU."""
    problems = shape.problems()

    from fmhatune.runtime.ahead import compile_ahead

    variants = [artifact.variant for artifact in compile_ahead(problems, table, shape.arch, jobs)]
    if as_json:
        output.emit({"cache": str(cache_dir()), "variants": [variant.to_json() for variant in variants]})
    else:
        output.say(f"{cache_dir()} has the {len(variants)} {variants[0].arch} kernel(s) for {len(problems)} problem(s)")
