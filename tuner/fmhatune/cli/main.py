"""The program: its commands, and how it ends."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import fmhatune
from fmhatune.catalog.families import module_of
from fmhatune.cli import (
    ablate,
    bench,
    compare,
    explain,
    fmha,
    inspect,
    machine,
    output,
    precompile,
    qualify,
    stored,
    variants,
    views,
)
from fmhatune.errors import UsageError
from fmhatune.host.machine import unusable

_INTERRUPTED = 130
_NEW_OBJECTS_A_COLLECTION = 50_000  # At Python's default, collecting garbage takes a tenth of a short command.
# The root of typer's errors, which is click's in some releases and typer's own in others.
_BAD_FLAGS: Any = next(kind for kind in typer.BadParameter.__mro__ if Exception in kind.__bases__)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
app.command()(fmha.fmha)
for command in (variants.space, variants.build, variants.check, bench.bench, ablate.ablate, compare.compare):
    app.command()(command)
for command in (stored.best, stored.query, stored.export, stored.merge, views.report, views.serve, views.notebook):
    app.command()(command)
for command in (explain.explain, machine.emulate, machine.doctor):
    app.command()(command)
app.command()(precompile.precompile)
app.command()(qualify.qualify)
app.add_typer(inspect.app, name="inspect")


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"fmhatune {fmhatune.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the fastest correct fused attention kernel. Start with `tune fmha --hd 64 --seq 4096`."""
    if faults := unusable():
        output.remark(f"warning: {faults}")


def run(arguments: Sequence[str]) -> int:
    try:
        return int(app(list(arguments) or ["--help"], prog_name="tune", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UsageError, OSError) as error:
        cause = str(error)
    except _BAD_FLAGS as error:
        cause = error.format_message()
    output.remark(f"error: {cause}")
    return 2


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(_NEW_OBJECTS_A_COLLECTION)
    status = run(sys.argv[1:])
    if status == _INTERRUPTED:
        resumes = ": finished trials are stored, and the same command resumes"
        output.remark(f"interrupted{resumes if sys.argv[1:2] in (['fmha'], ['ablate'], ['qualify']) else ''}")
    if not module_of.cache_info().currsize:  # A user's file may import Triton, which reports what is left as leaks.
        gc.freeze()  # Or the interpreter searches every imported module for cycles as it exits.
    sys.exit(status)
