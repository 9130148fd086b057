"""The flags that commands share, apart from those that name problems."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fmhatune.errors import UsageError
from fmhatune.workload import parsing

DEFAULT_DB = Path("results.db")

Json = Annotated[bool, Option("--json", help="Print one JSON value on standard output, and nothing else there.")]
Db = Annotated[Path, Option(metavar="PATH", help="The results database.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="S", help="Decides every random choice of configs.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KNOB=V[,V]", help="Narrow a knob. Repeatable.")]
Pin = Annotated[
    str | None, Option("--config", metavar="JSON_OR_FILE", help="One variant. Knobs left out take defaults.")
]
BundleFile = Annotated[Path | None, Option(metavar="FILE", help="Take kernels from a bundle, and compile nothing.")]
FamilyFile = Annotated[Path | None, Option(metavar="FILE.py", help="Your own generator, in place of the built-in one.")]
OnlyFamily = Annotated[Path | None, Option("--family", metavar="FILE.py", help="The results of your own generator.")]
Peers = Annotated[
    list[str] | None,
    Option("--peer", metavar="FILE.py:NAME", help="Race a function of (q, k, v) too, or a tuned family. Repeatable."),
]
Timeout = Annotated[str, Option(metavar="60s", help="A kernel's time on the GPU, beyond what its work needs.")]
Timing = Annotated[str, Option(metavar="sustained|rested", help="Time under steady load, or after a pause.")]
OnlyTiming = Annotated[str | None, Option("--timing", metavar="sustained|rested", help="Only results timed so.")]
OnlyLabel = Annotated[str | None, Option("--label", metavar="TEXT", help="Only results with this label.")]
OnlyGpu = Annotated[str | None, Option("--gpu", metavar="NAME", help="Only results from cards whose name has this.")]
Jobs = Annotated[
    int | None, Option(min=1, max=1024, metavar="N", help="Builds at once. Default: one a core, up to 16.")
]


def knob_flags(settings: list[str] | None, pin: str | None) -> tuple[dict[str, list[str]], dict[str, Any] | None]:
    """Parses `--set` and `--config`. Beside a config, a setting of one value replaces that knob's."""
    narrowing, config = parsing.narrowing(settings), parsing.config(pin)
    if config is not None:
        config |= {name: values[0] for name, values in narrowing.items() if len(values) == 1}
    return narrowing, config


def one_variant(settings: list[str] | None, pin: str | None) -> dict[str, Any]:
    narrowing, config = knob_flags(settings, pin or "{}")
    if several := [name for name, values in narrowing.items() if len(values) > 1]:
        raise UsageError(f"this command takes one variant, and --set gives {several[0]} several values")
    return config or {}
