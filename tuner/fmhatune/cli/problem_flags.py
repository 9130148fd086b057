"""The flags that name problems. There is one for each field that `Problem` declares."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fmhatune.catalog.families import ARCHS, family_of
from fmhatune.catalog.suites import SUITES
from fmhatune.cli import output
from fmhatune.errors import UsageError
from fmhatune.workload import cells, parsing
from fmhatune.workload.mix import Mix, mix_of
from fmhatune_kernels.declaration import Declaration
from fmhatune_kernels.problem import FIELDS, Problem


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _option(text: str, *names: str, metavar: str | None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Problem", show_default=False)


def typed_as(declared: Declaration) -> type:
    """The type in which a field's value arrives. Sizes are text, since they may be lists or end in k."""
    return {"flag": bool, "cap": float}.get(declared.kind, str)


def _annotation(name: str, declared: Declaration) -> Any:
    if declared.kind == "flag":
        return Annotated[bool | None, _option(declared.help, f"{_flag(name)}/{_flag(f'no_{name}')}", metavar=None)]
    metavar = {"choice": "|".join(declared.choices), "window": "LEFT,RIGHT", "cap": "X"}.get(declared.kind, "N")
    return Annotated[typed_as(declared) | None, _option(declared.help, metavar=metavar)]


_ANNOTATIONS: dict[str, Any] = {
    **{name: _annotation(name, declared) for name, declared in FIELDS.items()},
    "model": Annotated[Path | None, _option("Read the heads from a Hugging Face config.", metavar="config.json")],
    "workload": Annotated[Path | None, _option("Problems with weights: CSV, JSON or JSON Lines.", metavar="FILE")],
    "requests": Annotated[
        Path | None, _option("Make problems from a log of prompt and output lengths.", metavar="FILE")
    ],
    "tp": Annotated[str | None, _option("Take the heads of one of N tensor-parallel ranks.", metavar="N")],
    "suite": Annotated[str | None, _option("A named set of problems instead.", metavar="|".join(SUITES))],
    "arch": Annotated[str, _option("Default: the GPU's, or sm100 with none.", metavar="|".join(("auto", *ARCHS)))],
}


@dataclass(frozen=True)
class Shape:
    """The problem flags as they were typed. `typed` has the fields of a problem, with None for one not given."""

    typed: Mapping[str, Any] = field(default_factory=dict)
    model: Path | None = None
    workload: Path | None = None
    suite: str | None = None
    arch: str = "auto"
    requests: Path | None = None
    tp: str | None = None

    @property
    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in self.typed.items() if value is not None}

    def remarks(self) -> list[str]:
        """A line for each list of sizes that could have been meant as one number."""
        sizes = [(name, text) for name, text in self._given.items() if FIELDS[name].is_size]
        return [line for name, text in sizes if (line := parsing.list_remark(_flag(name), text))]

    def _values(self, name: str, typed: Any) -> list[Any]:
        declared = FIELDS[name]
        if declared.is_size:
            return parsing.sizes(_flag(name), typed)
        value = parsing.window(_flag(name), typed) if declared.kind == "window" else typed
        value = cells.choice(name, typed) if declared.kind == "choice" else value
        try:
            return [declared.checked(name, value, bool(self.typed.get("causal")))]
        except ValueError as error:
            raise UsageError(str(error)) from None

    def filters(self) -> dict[str, list[Any]]:
        """The values typed for each field of a problem, with no defaults."""
        return {name: self._values(name, typed) for name, typed in self._given.items()}

    @property
    def named(self) -> bool:
        """Whether the problems come from somewhere other than the flags."""
        return any(source is not None for source in (self.suite, self.model, self.workload, self.requests, self.tp))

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
            return mix_of(self.filters(), self.model, self.workload, output.note, self.requests, self._ranks)
        if self.model or self.workload or self.requests or self.tp:
            raise UsageError("--suite cannot go with --model, --workload, --requests or --tp")
        return dict.fromkeys(_of_suites(self.suite, self.filters()), 1.0)

    @property
    def _ranks(self) -> int | None:
        if self.tp is not None and not re.fullmatch(r"[1-9][0-9]{0,8}", self.tp):
            raise UsageError(f"--tp takes one number of ranks, such as 8, not {self.tp!r}")
        return None if self.tp is None else int(self.tp)

    def problems(self) -> list[Problem]:
        return list(self.mix)

    def problem(self) -> Problem:
        if len(problems := self.problems()) != 1:
            raise UsageError(f"this command takes one problem, and the flags name {len(problems)}")
        return problems[0]

    def words(self) -> list[str]:
        """The flags again, for a command to copy."""
        others = {name: getattr(self, name) for name in _ANNOTATIONS if name not in FIELDS}
        words = []
        for name, value in {**self._given, **others}.items():
            if isinstance(value, bool):
                words.append(_flag(name if value else f"no_{name}"))
            elif value is not None:
                words += [_flag(name), str(value)]
        return words


def _of_suites(names: str, values: dict[str, list[Any]]) -> list[Problem]:
    """The problems of the named suites that have the typed values."""
    if unknown := [name for name in names.split(",") if name not in SUITES]:
        raise UsageError(f"there is no suite {unknown[0]!r}: use {' or '.join(SUITES)}")
    problems = dict.fromkeys(problem for name in names.split(",") for problem in SUITES[name])
    if not (chosen := [p for p in problems if all(p.value_of(name) in values[name] for name in values)]):
        raise UsageError(f"no problem of the suite {names} has those flags")
    return chosen


def with_shape(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the problem flags, gathered into its first parameter."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [
        inspect.Parameter(name, keyword, default=getattr(Shape, name, None), annotation=annotation)
        for name, annotation in _ANNOTATIONS.items()
    ]
    own = [parameter.replace(kind=keyword) for parameter in inspect.signature(command).parameters.values()][1:]

    @functools.wraps(command)
    def wrapper(**flags: Any) -> None:
        typed = {name: flags.pop(name) for name in FIELDS}
        shape = Shape(typed, **{name: flags.pop(name) for name in _ANNOTATIONS if name not in FIELDS})
        for line in shape.remarks():
            output.note(line)
        command(shape, **flags)

    wrapper.__signature__ = inspect.Signature([*shared, *own])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*shared, *own)}
    return wrapper
