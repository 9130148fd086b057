"""Which compiled kernel serves a call: one from a table, of a given config, or of the tables that the package ships."""

import contextlib
import os
import platform
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from fmhatune import machine
from fmhatune.build.cache import sha256
from fmhatune.build.supply import open_supply
from fmhatune.errors import UsageError
from fmhatune.families import family_of
from fmhatune.paths import shipped
from fmhatune.records import Variant
from fmhatune.space import complete
from fmhatune.table import Table, read_table
from fmhatune_kernels.problem import Problem, Spec


class Source(Protocol):
    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]: ...

    def library(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Path: ...


@cache
def _compiled(arch: str, spec: Spec, knobs: tuple[tuple[str, object], ...]) -> Path:
    variant = Variant(arch, spec, complete(family_of(arch), spec, dict(knobs)))
    with contextlib.closing(open_supply(jobs=1)) as supply:
        artifact = supply.fetch(variant)
    if artifact.error:
        raise RuntimeError(f"the kernel did not build: {artifact.error}")
    return artifact.folder


def compiled(source: Source, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Path:
    """The folder of the source's config for the problem. The first use compiles it into the cache."""
    return _compiled(arch, problem.spec, tuple((k, str(v)) for k, v in source.config(arch, gpu, problem, sms).items()))


class Knobs:
    def __init__(self, knobs: Mapping[str, object]) -> None:
        self._knobs = knobs

    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]:
        return self._knobs

    def library(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Path:
        return compiled(self, arch, gpu, problem, sms) / "kernel.so"


@cache
def _shipped_tables() -> list[Table]:
    return [read_table(path) for path in sorted(shipped("configs").glob("*.json"))]


class Shipped(Knobs):
    """What was measured on this card, or else on another of its architecture, or else the default."""

    def __init__(self) -> None:
        super().__init__({})

    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]:
        current = (arch, family_of(arch).source_hash)
        tables = [table for table in _shipped_tables() if table.gpu and (table.arch, table.source_hash) == current]
        choices = (table.choose(problem, sms) for table in sorted(tables, key=lambda table: table.gpu != gpu))
        return next((choice.config for choice in choices if choice), {})


class Exported:
    """A table that carries its kernels never compiles."""

    def __init__(self, table: Table) -> None:
        self.table, self._warned = table, set[str]()
        if table.cpu not in (None, platform.machine()):
            raise UsageError(f"{table.path} has kernels for cpu {table.cpu!r}, and this host is {platform.machine()}")
        if table.family and not table.cpu:
            raise UsageError(f"{table.path} is of the family {table.family}: export it again --with-kernels")
        for library, digest in {(each.library, each.sha256) for each in table.choices()}:
            if library and not (library.is_file() and sha256(library) == digest):
                raise UsageError(
                    f"the kernel {library} is {'damaged: its sha256 differs' if library.exists() else 'missing'}"
                )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self.table.path} {text}", stacklevel=2)

    def check(self, arch: str, gpu: str | None) -> None:
        table = self.table
        if table.arch != arch:
            raise UsageError(f"{table.path} is for arch {table.arch}, not {arch}")
        if gpu and gpu != table.gpu:
            where = f"was tuned on the gpu {table.gpu}" if table.gpu else "was ranked by estimates"
            self._warn_once(f"{where}, so its configs may not be the fastest on this {gpu}")
        now = {"source_hash": family_of(arch).source_hash, "dsl_version": machine.installed("nvidia-cutlass-dsl")}
        if not table.cpu and (
            changed := [name for name, value in now.items() if value not in (None, getattr(table, name))]
        ):
            self._warn_once(f"has another {changed[0]}: its configs are compiled anew, and its speeds are stale")

    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]:
        self.check(arch, gpu)
        return choice.config if (choice := self.table.choose(problem, sms)) else {}

    def library(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Path:
        if not self.table.cpu:
            return compiled(self, arch, gpu, problem, sms) / "kernel.so"
        self.check(arch, gpu)
        if not ((choice := self.table.choose(problem, sms)) and choice.library):
            raise UsageError(
                f"{self.table.path} has no kernel for {problem.spec}: tune such a problem, and export again"
            )
        return choice.library


# An operator's arguments must be plain values, so a source travels as a name.
_LOADED: dict[str, Exported] = {}


def register(exported: Exported) -> str:
    _LOADED[name := f"loaded:{len(_LOADED)}"] = exported
    return name


def name_of(config: Any) -> str:
    """torch.compile must be able to follow this."""
    if config is None:
        return ""
    if isinstance(config, str | os.PathLike):
        return f"file:{config}"
    knobs = config.get("config", config) if isinstance(config, Mapping) else None
    if not isinstance(knobs, Mapping):
        raise ValueError("config must be a dict of knobs, a result, or the path of an export")
    return "knobs:" + "\n".join([f"{name}={value}" for name, value in knobs.items()])


@cache
def source_named(name: str) -> Source:
    kind, _, rest = name.partition(":")
    if kind == "knobs":
        return Knobs({knob: value for knob, _, value in (line.partition("=") for line in rest.splitlines())})
    return Exported(read_table(Path(rest))) if kind == "file" else _LOADED[name] if name else Shipped()
