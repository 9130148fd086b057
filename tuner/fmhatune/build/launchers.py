"""Provides the variants of a user's launcher. There is nothing to build: the launcher compiles when it is called."""

from contextlib import suppress
from pathlib import Path

from fmhatune.build.artifact import Artifact
from fmhatune.build.compiler import Compiler
from fmhatune.build.script import Script
from fmhatune.catalog.families import SM_COUNTS, launcher_family
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.records import Resources, Variant
from fmhatune.workers.fork_server import WorkerLost
from fmhatune_kernels.problem import Problem

_PRECOMPILE_SECONDS = 300


class Launchers(Compiler):
    entry_point = "fmhatune.launch.function:precompile"
    needs_gpu = True

    def __init__(self, jobs: int | None, family: Path) -> None:
        super().__init__(jobs, family)
        self._path = family.resolve()
        self._precompiled: set[tuple[Path, Problem]] = set()

    def _find_dsl(self) -> str:
        return machine.installed("nvidia-cutlass-dsl") or "none"

    def require_support(self, arch: str, problem: Problem) -> None:
        if problem.cache or problem.backward:
            raise UsageError(
                "a launcher is tuned for the forward pass with no cache: leave out the flags of the others"
            )
        if lacking := launcher_family(arch, self._path).launcher.lacks(problem):
            raise UsageError(f"{self._path.name} lacks {' and '.join(lacking)}: list what it takes in its `features`")

    def _script(self, variant: Variant) -> Script:
        return Script(str(self._path), None, variant.arch, dict(variant.config), self.family(variant.arch).source_hash)

    def fetch(self, variant: Variant) -> Artifact:
        return Artifact(self._script(variant).folder(), variant, Resources(0, 0))

    def fetch_for(self, variant: Variant, problem: Problem) -> Artifact:
        """Also lets the launcher fill its own cache. If that fails, the call on the GPU will show why or do without."""
        artifact, family = self.fetch(variant), launcher_family(variant.arch, self._path)
        if family.launcher.precompile and (artifact.folder, problem) not in self._precompiled:
            self._precompiled.add((artifact.folder, problem))
            what = (self._script(variant), problem, machine.sm_count(variant.arch) or SM_COUNTS[variant.arch][0])
            with suppress(WorkerLost):
                self._fork_server(family.target).run(self.entry_point, *what, timeout=_PRECOMPILE_SECONDS)
        return artifact
