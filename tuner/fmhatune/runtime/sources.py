"""Which compiled kernel serves a call: one from a table, of a given config, or of the tables that the package ships."""

import contextlib
import itertools
import logging
import os
import platform
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fmhatune.build.artifact import Artifact
from fmhatune.build.cache import sha256
from fmhatune.build.compiler import Compiler
from fmhatune.catalog.families import current_family, families_of
from fmhatune.catalog.space import complete, is_legal
from fmhatune.deploy.table import Table, read_table
from fmhatune.errors import UsageError
from fmhatune.estimate.untuned import among_shortlist, untuned_config
from fmhatune.host import machine
from fmhatune.host.paths import cache_dir, shipped
from fmhatune.records import Variant
from fmhatune_kernels.family import GENERATOR
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import Signature


class Library(NamedTuple):
    path: Path
    signature: Signature


@cache
def _say_that_first_calls_compile() -> None:
    logging.getLogger("fmhatune").warning(
        "fmhatune is compiling a kernel, which takes some seconds for the first call of each kind. They are kept in %s,"
        " and `tune precompile` makes them ahead.",
        cache_dir(),
    )


@cache
def _completed(arch: str, spec: Spec, knobs: tuple[tuple[str, object], ...]) -> Variant:
    return Variant(arch, spec, complete(families_of(arch), spec, dict(knobs)))


@cache
def _compiled(arch: str, spec: Spec, knobs: tuple[tuple[str, object], ...]) -> Artifact:
    variant = _completed(arch, spec, knobs)
    with contextlib.closing(Compiler(jobs=1)) as compiler:
        if not compiler.has_built(variant):
            _say_that_first_calls_compile()
        artifact = compiler.fetch(variant)
    if artifact.error:
        raise RuntimeError(f"the kernel did not build: {artifact.error}")
    return artifact


class Source:
    """Chooses a config for each problem, and has its kernel. The first use of a config compiles it into the cache."""

    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]:
        """The knobs that it sets. The others take the legal values that are nearest the default."""
        raise NotImplementedError

    def _chosen(self, arch: str, gpu: str | None, problem: Problem, sms: int | None) -> tuple[tuple[str, object], ...]:
        return tuple((name, str(value)) for name, value in self.config(arch, gpu, problem, sms).items())

    def variant(self, arch: str, gpu: str | None, problem: Problem, sms: int | None) -> Variant:
        return _completed(arch, problem.spec, self._chosen(arch, gpu, problem, sms))

    def _artifact(self, arch: str, gpu: str | None, problem: Problem, sms: int | None) -> Artifact:
        return _compiled(arch, problem.spec, self._chosen(arch, gpu, problem, sms))

    def library(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Library:
        """The kernel for a GPU."""
        artifact = self._artifact(arch, gpu, problem, sms)
        return Library(artifact.folder / "kernel.so", artifact.signature)

    def folder(self, arch: str, problem: Problem) -> Path:
        """The kernel for the emulator."""
        return self._artifact(arch, None, problem, None).folder


class Knobs(Source):
    def __init__(self, knobs: Mapping[str, object]) -> None:
        self._knobs = knobs

    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]:
        return self._knobs


@cache
def _shipped_tables() -> list[Table]:
    return [read_table(path) for path in sorted(shipped("configs").glob("*.json"))]


class Shipped(Source):
    """Takes what was measured on this card, or else on another of its architecture, or else what suits the shape.

    Nobody tuned these tables for the user's shapes, so away from their own the family's shortlist competes with them.
    """

    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]:
        families, tables = families_of(arch), [each for each in _shipped_tables() if each.gpu and each.arch == arch]
        tables.sort(key=lambda table: table.gpu != gpu)
        # The two 16-bit types take the same instructions and the same room.
        for alike, table in itertools.product(dict.fromkeys([problem, replace(problem, dtype="bf16")]), tables):
            # After an edit to the kernels a table's speeds are stale, but its configs are still the best guess.
            with contextlib.suppress(UsageError):
                if choice := table.choose(alike, sms, alike_only=True):
                    config = complete(families, problem.spec, choice.config)
                    return config if table.has_tuned(alike) else among_shortlist(config, families, problem, sms)
        return untuned_config(families, problem, sms)


class Exported(Source):
    """A user's table. One that carries its kernels never compiles for a GPU."""

    def __init__(self, table: Table) -> None:
        self.table, self._warned = table, set[str]()
        if table.cpu not in (None, platform.machine()):
            raise UsageError(f"{table.path} has kernels for cpu {table.cpu!r}, and this host is {platform.machine()}")
        if table.family and not table.cpu:
            raise UsageError(f"{table.path} is of the family {table.family}: export it again --with-kernels")
        for library, digest in {(each.library, each.sha256) for each in table.choices()}:
            if library and not (library.is_file() and sha256(library) == digest):
                trouble = "damaged: its sha256 differs" if library.exists() else "missing"
                raise UsageError(f"the kernel {library} is {trouble}")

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
        if not table.cpu:
            self._warn_if_stale()

    def _warn_if_stale(self) -> None:
        table = self.table
        edited = current_family(table.arch, table.source_hash) is None
        if edited or machine.installed("nvidia-cutlass-dsl") not in (None, table.dsl_version):
            changed = "source_hash" if edited else "dsl_version"
            self._warn_once(f"has another {changed}: its configs are compiled anew, and its speeds are stale")

    def config(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Mapping[str, object]:
        self.check(arch, gpu)
        choice = self.table.choose(problem, sms, alike_only=not self.table.cpu)
        # A config that was tuned for another spec may not be legal for this one.
        if choice and (problem.spec in self.table.by_spec or is_legal(families_of(arch), problem.spec, choice.config)):
            return choice.config
        return untuned_config(families_of(arch), problem, sms)

    def _carried(self, arch: str, gpu: str | None, problem: Problem, sms: int | None) -> Library:
        self.check(arch, gpu)
        choice = self.table.choose(problem, sms, alike_only=True)
        if not choice and (choice := self.table.choose(problem, sms)):
            self._warn_once(f"has no tuned shape like that of this call ({problem.spec}), so it may be slow")
        if not (choice and choice.library):
            advice = "tune such a problem, and export again"
            raise UsageError(f"{self.table.path} has no kernel for {problem.spec}: {advice}")
        return Library(choice.library, choice.signature)

    def library(self, arch: str, gpu: str | None, problem: Problem, sms: int | None = None) -> Library:
        return self._carried(arch, gpu, problem, sms) if self.table.cpu else super().library(arch, gpu, problem, sms)

    def folder(self, arch: str, problem: Problem) -> Path:
        """A table carries no PTX, so the config is compiled again. A call that would fail on a GPU is still refused."""
        if self.table.family:
            advice = "check its kernels with `tune check --emulate --family`"
            raise UsageError(f"{self.table.path} is of the family {self.table.family}, and holds no PTX: {advice}")
        if self.table.cpu:
            self._carried(arch, None, problem, None)
            self._warn_if_stale()
        return super().folder(arch, problem)


# An operator's arguments must be plain values, so a source travels as a name.
_LOADED: dict[str, Exported] = {}


def register(exported: Exported) -> str:
    _LOADED[name := f"loaded:{len(_LOADED)}"] = exported
    return name


def name_of(config: Any, configs_only: bool = False) -> str:
    """The name of the source that a call's `config` stands for. torch.compile must be able to follow this.

    With `configs_only`, an export is read as if it carried no kernels.
    """
    if config is None:
        return ""
    if isinstance(config, str | os.PathLike):
        return f"{'configs' if configs_only else 'file'}:{config}"
    knobs = config.get("config", config) if isinstance(config, Mapping) else None
    if not isinstance(knobs, Mapping):
        raise ValueError("config must be a dict of knobs, a result, or the path of an export")
    return "knobs:" + "\n".join([f"{name}={value}" for name, value in knobs.items()])


def names_by_pass(name: str) -> tuple[str, str]:
    """The sources of a call's forward and backward kernels. Knobs are for one pass, and the other takes the shipped."""
    scheme, _, knobs = name.partition(":")
    if scheme != "knobs":
        return name, name
    return ("", name) if f"{GENERATOR}=backward" in knobs.splitlines() else (name, "")


@cache
def source_named(name: str) -> Source:
    scheme, _, rest = name.partition(":")
    if scheme == "knobs":
        return Knobs({knob: value for knob, _, value in (line.partition("=") for line in rest.splitlines())})
    if scheme == "file":
        return Exported(read_table(Path(rest)))
    if scheme == "configs":
        table = read_table(Path(rest))
        return Exported(table if table.family else replace(table, cpu=None))
    return _LOADED[name] if name else Shipped()
