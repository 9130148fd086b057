"""What runs on a node: the same compiler, emulator and GPU worker as on one host. Files come and go as bytes."""

import hashlib
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import ray

from fmhatune.build import cache as build_cache
from fmhatune.build.artifact import Artifact
from fmhatune.build.compiler import Compiler
from fmhatune.devices.emulator import Emulator
from fmhatune.devices.gpu import Gpu
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.measure.contender import Contender
from fmhatune.records import Variant, Verdict
from fmhatune.workers.fork_server import WorkerLost
from fmhatune_kernels.problem import Problem

Files = dict[str, bytes]


class Unable(Exception):
    """This node lacks what the task needs, and another may have it."""


Answer = tuple[Any, Exception | None, str]  # a value or an error, and the node's id


def guarded(work: Callable[..., Any], *arguments: Any) -> Answer:
    """Runs a task, and returns our own errors as values. Ray would bury their one line in a traceback."""
    node = ray.get_runtime_context().get_node_id()
    try:
        return work(*arguments), None, node
    except (UsageError, WorkerLost, Unable) as error:
        return None, error, node


def pack(folder: Path, *suffixes: str) -> Files:
    wanted = (
        path for path in folder.iterdir() if path.name != "hashes.json" and path.suffix in (suffixes or path.suffixes)
    )
    return {path.name: path.read_bytes() for path in wanted}


def unpack(files: Files, into: Path) -> None:
    for name, data in files.items():
        (into / Path(name).name).write_bytes(data)


def kept(files: Files) -> Path:
    folder = build_cache.entry("carried", {name: hashlib.sha256(data).hexdigest() for name, data in files.items()})
    if not build_cache.is_whole(folder):
        build_cache.publish(folder, lambda scratch: unpack(files, scratch))
    return folder


@cache
def _compiler() -> Compiler:
    """The node's compiler. Ray keeps a process for later tasks, so the DSL is imported once."""
    try:
        return Compiler(jobs=1)
    except UsageError as error:
        raise Unable(str(error)) from None


def dsl_version() -> str:
    return _compiler().dsl_version


def build(variant: Variant, build_hash: str, dsl: str, entry_point: str) -> Files:
    compiler = _compiler()
    if (compiler.family(variant.arch, variant.generator).build_hash, compiler.dsl_version) != (build_hash, dsl):
        raise Unable("its kernels or its DSL are another version than the coordinator's")
    compiler.entry_point = entry_point
    if (artifact := compiler.fetch(variant)).error:
        raise WorkerLost("crashed", artifact.error)
    return pack(artifact.folder)


def build_fa4(arch: str, problem: Problem, sm_count: int | None) -> Files | None:
    folder = _compiler().fetch_fa4(arch, problem, sm_count)
    return pack(folder, ".so", ".json") if folder else None


@cache
def _emulator() -> Emulator:
    return Emulator()


def emulate(artifact: Artifact, files: Files, *options: Any) -> Verdict:
    try:
        return _emulator().check(replace(artifact, folder=kept(files)), *options)
    except UsageError as error:
        raise Unable(str(error)) from None


def open_gpu(patience_seconds: float | None) -> Gpu:
    """Opens this actor's card, which is the only one that Ray leaves visible."""
    if not machine.cards():
        raise UsageError(f"Ray counts a GPU on a node where {machine.unusable() or 'NVML finds none'}")
    return Gpu(machine.cards()[0], patience_seconds)


class Supervisor:
    """A GPU's actor. It never starts CUDA itself, so a kernel that faults costs its worker and not the actor."""

    def __init__(self, opener: str, patience_seconds: float | None) -> None:
        self._open: Callable[[], Gpu] = lambda: pkgutil.resolve_name(opener)(patience_seconds)
        self._folders: dict[Path | None, Path | None] = {None: None}

    def start(self) -> machine.Card:
        self._gpu = self._open()
        return self._gpu.card

    def _local(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._local, value))
        return replace(value, folder=self._folders[value.folder]) if isinstance(value, Contender) else value

    def ask(self, carried: dict[Path, Files], request: str, *arguments: Any) -> Any:
        """Passes a request to the GPU.

        `carried` has the files of new contenders, by their folders on the coordinator.
        """
        self._folders |= {theirs: kept(files) for theirs, files in carried.items()}
        return getattr(self._gpu, request)(*map(self._local, arguments))

    def guarded(self, method: str, *arguments: Any) -> Answer:
        return guarded(getattr(self, method), *arguments)
