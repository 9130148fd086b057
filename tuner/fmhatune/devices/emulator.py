"""The emulator, as the coordinator sees it. It gives verdicts and modelled times, and measures nothing."""

from pathlib import Path

from fmhatune.build.artifact import Artifact
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import Explanation
from fmhatune.records import Verdict
from fmhatune.workers.fork_server import ForkServer, WorkerLost
from fmhatune_kernels.problem import Problem

_WORKER = "fmhatune.devices.emulator_worker"
_SECONDS = 600


class Emulator:
    """Puts variants through the gate in workers that run the emulator. It is safe to share between threads."""

    def __init__(self) -> None:
        self._fork_server = ForkServer([_WORKER], {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})

    def check(self, artifact: Artifact, problem: Problem | None, strict: bool) -> Verdict:
        arguments = (artifact.folder, artifact.variant.spec, problem, strict)
        try:
            verdict: Verdict = self._fork_server.run(f"{_WORKER}:check", *arguments, timeout=_SECONDS)
        except WorkerLost as lost:
            return Verdict(lost.status, None, str(lost))
        return verdict

    def model(self, artifact: Artifact, problem: Problem) -> Explanation:
        try:
            found: Explanation = self._fork_server.run(f"{_WORKER}:model", artifact.folder, problem, timeout=_SECONDS)
        except WorkerLost as lost:
            raise UsageError(f"the timing model failed: {lost}") from None
        return found

    def dump(self, artifact: Artifact, problem: Problem, into: Path) -> None:
        try:
            self._fork_server.run(f"{_WORKER}:dump", artifact.folder, problem, into.absolute(), timeout=_SECONDS)
        except WorkerLost as lost:
            raise UsageError(f"cannot write a launch folder to {into}: {lost}") from None

    def close(self) -> None:
        self._fork_server.close()
