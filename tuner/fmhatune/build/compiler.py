"""Compiles variants in parallel workers, through the cache."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from fmhatune.build import cache, link
from fmhatune.build.artifact import Artifact, read_artifact
from fmhatune.build.provider import KernelProvider
from fmhatune.catalog.families import SM_COUNTS, families_of, family_of, on_card
from fmhatune.catalog.space import Narrowing, Space, complete, generators_for, is_legal
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.peers import fa4_build
from fmhatune.records import Resources, Variant
from fmhatune.workers.fork_server import ForkServer, WorkerLost
from fmhatune_kernels.family import FIRST_GENERATOR, Config, Family
from fmhatune_kernels.fingerprint import text_fingerprint
from fmhatune_kernels.problem import Problem, Spec

_BUILD_SECONDS, _FA4_SECONDS = 300, 600
_COMPILE = "fmhatune.build.worker:compile_into"
# The DSL imports these in mid-compile. It imports tvm_ffi too, but that starts the driver, and a forked child which
# starts it again crashes. The DSL does so for a kernel with several CTAs on an SM.
_IMPORTED_LATE = ("torch", "cutlass.utils")
_MAX_JOBS = 16  # Each takes up to 700 MB.


@functools.cache
def _recipe() -> str:
    """Identifies the tuner's own part in a build: the compiler's options, and the linker's."""
    return text_fingerprint([Path(__file__).with_name(name) for name in ("worker.py", "link.py")])


class Compiler(KernelProvider):
    """Provides any legal variant, by compiling it."""

    compiles = True
    entry_point = _COMPILE

    def __init__(self, jobs: int | None = None, family: Path | None = None) -> None:
        self._file = family and family.absolute()
        self.family_name = family.stem if family else None
        self.dsl_version = self._find_dsl()
        self.jobs = jobs or min(machine.cores(), _MAX_JOBS)
        self._families: dict[tuple[str, str], Family] = {}
        self._fork_servers: dict[str | None, ForkServer] = {}
        self._fa4_errors: dict[fa4_build.Fa4Spec, str] = {}
        self._closed = False
        self._lock = threading.Lock()
        self._building: dict[Path, threading.Lock] = {}

    def _find_dsl(self) -> str:
        link.runtime_archive()
        link.c_compiler()
        return version("nvidia-cutlass-dsl")

    def resolve_arch(self, arch: str) -> str:
        return machine.resolve_arch(arch, self._file)

    def generators(self, arch: str, spec: Spec) -> list[str]:
        return generators_for(families_of(arch, self._file), spec)

    def family(self, arch: str, generator: str = FIRST_GENERATOR) -> Family:
        if (arch, generator) not in self._families:
            self._families[arch, generator] = on_card(family_of(arch, generator, self._file), machine.sm_count(arch))
        return self._families[arch, generator]

    def source_hashes(self, arch: str, generator: str = FIRST_GENERATOR) -> tuple[str, ...]:
        return self.family(arch, generator).source_hashes

    def space_of(self, arch: str, spec: Spec, generator: str, narrowing: Narrowing) -> Space:
        space = Space.of(self.family(arch, generator), spec, narrowing)
        if not space:
            reason = space.rejected.most_common(1)[0][0]
            raise UsageError(f"no config with those knobs is legal on {arch} at hd {spec.hd}: {reason}")
        return space

    def complete(self, arch: str, spec: Spec, given: Mapping[str, object]) -> Config:
        return complete(families_of(arch, self._file), spec, given)

    def offers(self, variant: Variant) -> bool:
        return is_legal(families_of(variant.arch, self._file), variant.spec, variant.config)

    def _fork_server(self, target: str | None) -> ForkServer:
        """The fork server for a target, or with None one that has not imported the DSL.

        Each target needs its own, since the DSL reads the target when it is imported.
        """
        with self._lock:
            if self._closed:
                raise UsageError("the compiler has been closed")
            if target not in self._fork_servers:
                dsl = {"CUTE_DSL_ARCH": target} if target else {}
                preload = [self.entry_point.partition(":")[0]] if target else []
                if target and self.entry_point == _COMPILE:  # Others' compiles would keep those in the user's folder.
                    dsl["CUTE_DSL_KEEP"] = "ptx,cubin"
                    preload += _IMPORTED_LATE
                self._fork_servers[target] = ForkServer(preload, {**dsl, "CUDA_VISIBLE_DEVICES": ""})
            return self._fork_servers[target]

    def _cached(self, folder: Path, fill: Callable[[Path], object]) -> Path:
        """Fills a cache folder unless it is whole. Searches that want the same kernel at once share one build."""
        with self._building.setdefault(folder, threading.Lock()):
            if not cache.is_whole(folder):
                cache.publish(folder, fill)
        return folder

    def _compile(self, variant: Variant, into: Path) -> None:
        family = self.family(variant.arch, variant.generator)
        what = (variant, family.build_hash, self._file)
        self._fork_server(family.target).run(self.entry_point, into, *what, timeout=_BUILD_SECONDS)

    def _folder(self, variant: Variant) -> Path:
        family = self.family(variant.arch, variant.generator)
        return cache.entry("kernels", variant.to_json(), family.target, family.build_hash, _recipe(), self.dsl_version)

    def has_built(self, variant: Variant) -> bool:
        return cache.is_whole(self._folder(variant))

    def fetch(self, variant: Variant) -> Artifact:
        """Compiles a variant, or finds it in the cache. A failure is not cached, since its cause may be the machine."""
        family, folder = self.family(variant.arch, variant.generator), self._folder(variant)
        try:
            return read_artifact(self._cached(folder, lambda scratch: self._compile(variant, scratch)))
        except WorkerLost as lost:
            cache.require_room(folder)
            plan = family.plan(variant.spec, variant.config)
            return Artifact(folder, variant, Resources(plan.smem_bytes, plan.tmem_columns), str(lost))

    def _build_fa4(self, spec: fa4_build.Fa4Spec, into: Path) -> None:
        """Builds FlashAttention-4 from a worker, so that closing the compiler ends the build. It fails only once."""
        if spec not in self._fa4_errors:
            try:
                self._fork_server(None).run(f"{fa4_build.__name__}:build", spec, into, timeout=_FA4_SECONDS)
                return
            except (UsageError, WorkerLost) as error:
                self._fa4_errors[spec] = str(error)
        raise UsageError(self._fa4_errors[spec])

    def fetch_fa4(self, arch: str, problem: Problem, sm_count: int | None = None) -> Path | None:
        if not (release := machine.installed("flash-attn-4")):
            return None
        spec = fa4_build.spec_for(arch, problem, None if sm_count == SM_COUNTS[arch][0] else sm_count)
        folder = cache.entry("fa4", asdict(spec), release, self.dsl_version)
        return self._cached(folder, lambda scratch: self._build_fa4(spec, scratch))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for fork_server in self._fork_servers.values():
            fork_server.close()
