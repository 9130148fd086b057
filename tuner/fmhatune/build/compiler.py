"""Compiles variants in parallel workers, through the cache."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from fmhatune import machine
from fmhatune.build import cache, link
from fmhatune.build.artifact import Artifact, read_artifact
from fmhatune.errors import UsageError
from fmhatune.families import family_in, family_of
from fmhatune.peers import fa4_build
from fmhatune.records import Resources, Variant
from fmhatune.space import Narrowing, Space, complete, knobs_of
from fmhatune.workers.nursery import Nursery, WorkerLost
from fmhatune_kernels.family import Config, Family, Illegal
from fmhatune_kernels.problem import Problem, Spec

_BUILD_SECONDS = 300
_MAX_JOBS = 16  # Each takes up to 700 MB.


class Compiler:
    """A `Supply` of any legal variant."""

    compiles = True
    entry_point = "fmhatune.build.compile:compile_into"

    def __init__(self, jobs: int | None = None, family: Path | None = None) -> None:
        self._file = family and family.absolute()
        self.family_name = family.stem if family else None
        self.dsl_version = self._find_dsl()
        self.jobs = jobs or min(machine.cores(), _MAX_JOBS)
        self._nurseries: dict[str, Nursery] = {}
        self._closed = False
        self._lock = threading.Lock()
        self._building: dict[Path, threading.Lock] = {}

    def _find_dsl(self) -> str:
        link.runtime_archive()
        link.c_compiler()
        return version("nvidia-cutlass-dsl")

    def resolve_arch(self, arch: str) -> str:
        return machine.resolve_arch(arch, self._file)

    def family(self, arch: str) -> Family:
        return family_in(self._file) if self._file else family_of(arch)

    def source_hash(self, arch: str) -> str:
        return self.family(arch).source_hash

    def space(self, arch: str, spec: Spec, narrowing: Narrowing) -> Space:
        space = Space.of(self.family(arch), spec, narrowing)
        if not space:
            reason = space.rejected.most_common(1)[0][0]
            raise UsageError(f"no config with those knobs is legal on {arch} at hd {spec.hd}: {reason}")
        return space

    def complete(self, arch: str, spec: Spec, given: Mapping[str, object]) -> Config:
        return complete(self.family(arch), spec, given)

    def offers(self, variant: Variant) -> bool:
        family = self.family(variant.arch)
        knobs = knobs_of(family)
        if variant.config.keys() != knobs.keys() or any(variant.config[name] not in knobs[name] for name in knobs):
            return False
        try:
            family.plan(variant.spec, variant.config)
        except Illegal:
            return False
        return True

    def _nursery(self, target: str) -> Nursery:
        """The DSL reads its target once, when it is imported."""
        with self._lock:
            if self._closed:
                raise UsageError("the compiler has been closed")
            if target not in self._nurseries:
                env = {"CUTE_DSL_ARCH": target, "CUTE_DSL_KEEP": "ptx,cubin", "CUDA_VISIBLE_DEVICES": ""}
                self._nurseries[target] = Nursery([self.entry_point.partition(":")[0]], env)
            return self._nurseries[target]

    def _cached(self, folder: Path, fill: Callable[[Path], object]) -> Path:
        """Searches that want the same kernel at once share one build."""
        with self._building.setdefault(folder, threading.Lock()):
            if not cache.is_whole(folder):
                cache.publish(folder, fill)
        return folder

    def _compile(self, variant: Variant, into: Path) -> None:
        family = self.family(variant.arch)
        what = (variant, family.source_hash, self._file)
        self._nursery(family.target).run(self.entry_point, into, *what, timeout=_BUILD_SECONDS)

    def fetch(self, variant: Variant) -> Artifact:
        """Failures are not cached: the cause may have been the machine's."""
        family = self.family(variant.arch)
        folder = cache.entry("kernels", asdict(variant), family.target, family.source_hash, self.dsl_version)
        try:
            return read_artifact(self._cached(folder, lambda scratch: self._compile(variant, scratch)))
        except WorkerLost as lost:
            cache.require_room(folder)
            plan = family.plan(variant.spec, variant.config)
            return Artifact(folder, variant, Resources(plan.smem_bytes, plan.tmem_columns), str(lost))

    def fetch_fa4(self, arch: str, problem: Problem) -> Path | None:
        parts = {**problem.to_json(), "dtype": {"bf16": "bfloat16", "fp16": "float16"}[problem.dtype]}
        if parts.pop("varlen") or not (release := machine.installed("flash-attn-4")):
            return None
        spec = fa4_build.Fa4Spec(arch=arch, **parts)
        folder = cache.entry("fa4", asdict(spec), release, self.dsl_version)
        return self._cached(folder, lambda scratch: fa4_build.build(spec, scratch))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for nursery in self._nurseries.values():
            nursery.close()
