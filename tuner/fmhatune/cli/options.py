"""The flags that commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fmhatune import parsing
from fmhatune.cli import output
from fmhatune.errors import UsageError
from fmhatune.families import family_of
from fmhatune.suites import SUITES
from fmhatune.workload.mix import Mix, mix_of
from fmhatune_kernels.problem import DTYPES, Problem, checked_softcap, checked_window

DEFAULT_DB = Path("results.db")
_SIZES = ("hd", "seq", "seq_k", "batch", "heads", "kv_heads")
_AS_TYPED = ("dtype", "causal", "lse", "varlen")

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
Timing = Annotated[str, Option(metavar="sustained|rested", help="Time under steady load, or after a pause.")]
OnlyTiming = Annotated[str | None, Option("--timing", metavar="sustained|rested", help="Only results timed so.")]
OnlyLabel = Annotated[str | None, Option("--label", metavar="TEXT", help="Only results with this label.")]
OnlyGpu = Annotated[str | None, Option("--gpu", metavar="NAME", help="Only results from cards whose name has this.")]
Jobs = Annotated[
    int | None, Option(min=1, max=1024, metavar="N", help="Builds at once. Default: one a core, up to 16.")
]


def _flag(text: str, *names: str, metavar: str | None = "N") -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Problem", show_default=False)


@dataclass(frozen=True)
class Shape:
    """The problem flags as typed."""

    hd: Annotated[str | None, _flag("Head size: a multiple of 8, up to 256.")] = None
    seq: Annotated[str | None, _flag("Queries: 4096 or 4k. A list such as 1k,4k is several problems.")] = None
    seq_k: Annotated[str | None, _flag("Keys. Default: seq.")] = None
    batch: Annotated[str | None, _flag("Default: 16384 // seq, at least 1.")] = None
    heads: Annotated[str | None, _flag("Default: 2048 // hd.")] = None
    kv_heads: Annotated[str | None, _flag("Default: heads.")] = None
    dtype: Annotated[str | None, _flag("Default: bf16.", metavar="bf16|fp16")] = None
    causal: Annotated[bool | None, _flag("Mask, aligned bottom right.", "--causal/--no-causal", metavar=None)] = None
    lse: Annotated[bool | None, _flag("Also write each row's log-sum-exp.", "--lse/--no-lse", metavar=None)] = None
    window: Annotated[str | None, _flag("Keys seen on each side. -1 is no limit.", metavar="LEFT,RIGHT")] = None
    softcap: Annotated[float | None, _flag("Cap each score s to X tanh(s / X).", metavar="X")] = None
    varlen: Annotated[
        bool | None, _flag("A packed batch, of lengths up to seq.", "--varlen/--no-varlen", metavar=None)
    ] = None
    model: Annotated[Path | None, _flag("Read the heads from a Hugging Face config.", metavar="config.json")] = None
    workload: Annotated[Path | None, _flag("Problems with weights: CSV, JSON or JSON Lines.", metavar="FILE")] = None
    suite: Annotated[str | None, _flag("A named set of problems instead.", metavar="|".join(SUITES))] = None
    arch: Annotated[str, _flag("Default: the GPU's, or sm100 with none.", metavar="auto|sm90|sm100")] = "auto"

    def _sizes(self) -> list[tuple[str, str, str]]:
        """The field, flag and text of each size that was typed."""
        typed = {name: getattr(self, name) for name in _SIZES}
        return [(name, f"--{name.replace('_', '-')}", text) for name, text in typed.items() if text is not None]

    def remarks(self) -> list[str]:
        """A line for each list of sizes that could have been meant as one number."""
        return [line for _, flag, text in self._sizes() if (line := parsing.list_remark(flag, text))]

    def filters(self) -> dict[str, list[Any]]:
        """The values typed for each part of a problem, with no defaults."""
        values: dict[str, list[Any]] = {name: parsing.sizes(flag, text) for name, flag, text in self._sizes()}
        if self.dtype not in (None, *DTYPES):
            raise UsageError(f"dtype {self.dtype!r} is not supported: use {' or '.join(DTYPES)}")
        try:
            if self.window is not None:
                values["window"] = [checked_window(parsing.window("--window", self.window), bool(self.causal))]
            if self.softcap is not None:
                values["softcap"] = [checked_softcap(self.softcap)]
        except ValueError as error:
            raise UsageError(str(error)) from None
        return values | {name: [getattr(self, name)] for name in _AS_TYPED if getattr(self, name) is not None}

    @property
    def named(self) -> bool:
        """Whether the problems come from somewhere other than the flags."""
        return any(source is not None for source in (self.suite, self.model, self.workload))

    @property
    def given(self) -> bool:
        return bool(self.filters()) or self.named

    @property
    def only_arch(self) -> str | None:
        return None if self.arch == "auto" else family_of(self.arch).arch

    @functools.cached_property
    def mix(self) -> Mix:
        """The problems, with their weights."""
        if self.suite is None:
            return mix_of(self.filters(), self.model, self.workload, output.note)
        if self.model or self.workload:
            raise UsageError("--suite cannot go with --model or --workload")
        return dict.fromkeys(self._suite(self.suite, self.filters()), 1.0)

    def problems(self) -> list[Problem]:
        return list(self.mix)

    @staticmethod
    def _suite(names: str, values: dict[str, list[Any]]) -> list[Problem]:
        """Problem flags choose among a suite's problems."""
        if unknown := [name for name in names.split(",") if name not in SUITES]:
            raise UsageError(f"there is no suite {unknown[0]!r}: use {' or '.join(SUITES)}")
        problems = dict.fromkeys(problem for name in names.split(",") for problem in SUITES[name])
        if not (chosen := [p for p in problems if all(getattr(p, name) in values[name] for name in values)]):
            raise UsageError(f"no problem of the suite {names} has those flags")
        return chosen

    def words(self) -> list[str]:
        """The flags again, for a command to copy."""
        words = []
        for field in fields(self):
            name, value = field.name.replace("_", "-"), getattr(self, field.name)
            if value is not None:
                words += [f"--{'no-' * (not value)}{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
        return words

    def problem(self) -> Problem:
        if len(problems := self.problems()) != 1:
            raise UsageError(f"this command takes one problem, and the flags name {len(problems)}")
        return problems[0]


def with_shape(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the problem flags, gathered into its first parameter."""
    shared = inspect.signature(Shape).parameters.values()
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def wrapper(**flags: Any) -> None:
        shape = Shape(**{field.name: flags.pop(field.name) for field in fields(Shape)})
        for line in shape.remarks():
            output.note(line)
        command(shape, **flags)

    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*shared, *own)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def knob_flags(settings: list[str] | None, pin: str | None) -> tuple[dict[str, list[str]], dict[str, Any] | None]:
    """`--set` and `--config`. Beside a config, a setting of one value replaces that knob's."""
    narrowing, config = parsing.narrowing(settings), parsing.config(pin)
    if config is not None:
        config |= {name: values[0] for name, values in narrowing.items() if len(values) == 1}
    return narrowing, config


def one_variant(settings: list[str] | None, pin: str | None) -> dict[str, Any]:
    narrowing, config = knob_flags(settings, pin or "{}")
    if several := [name for name, values in narrowing.items() if len(values) > 1]:
        raise UsageError(f"this command takes one variant, and --set gives {several[0]} several values")
    return config or {}
