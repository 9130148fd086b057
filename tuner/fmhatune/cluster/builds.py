"""The compiler and the emulator, as tasks on the cluster's CPUs."""

from pathlib import Path

from fmhatune.build.artifact import Artifact
from fmhatune.build.compiler import Compiler
from fmhatune.cluster import node
from fmhatune.cluster.session import Session
from fmhatune.devices.emulator import Emulator
from fmhatune.records import Variant, Verdict
from fmhatune_kernels.problem import Problem

_LEAST_JOBS = 8  # More than there are CPUs only queue in Ray, and are there for nodes that join.


class RayCompiler(Compiler):
    """Compiles on the cluster. Kernels go into the coordinator's cache, under the key that a local build would have."""

    def __init__(self, session: Session, jobs: int | None = None) -> None:
        self._session = session
        super().__init__(jobs or max(2 * sum(session.nodes_with("CPU").values()), _LEAST_JOBS))

    def _find_dsl(self) -> str:
        return str(self._session.run(node.dsl_version))

    def _compile(self, variant: Variant, into: Path) -> None:
        versions = self.family(variant.arch, variant.generator).build_hash, self.dsl_version
        node.unpack(self._session.run(node.build, variant, *versions, self.entry_point), into)

    def fetch_fa4(self, arch: str, problem: Problem, sm_count: int | None = None) -> Path | None:
        files = self._session.run(node.build_fa4, arch, problem, sm_count)
        return node.kept(files) if files else None

    def close(self) -> None:
        self._session.closed = True


class RayEmulator(Emulator):
    def __init__(self, session: Session) -> None:
        self._session = session

    def check(self, artifact: Artifact, problem: Problem | None, strict: bool) -> Verdict:
        verdict: Verdict = self._session.run(node.emulate, artifact, node.pack(artifact.folder), problem, strict)
        return verdict

    def close(self) -> None:
        self._session.closed = True
