"""A GPU, as the coordinator sees it. The coordinator itself never starts CUDA."""

from collections.abc import Sequence
from typing import Any

from fmhatune.build.script import script_in
from fmhatune.devices.device import CardFailed, Device
from fmhatune.devices.lock import exclusive
from fmhatune.host.machine import Card
from fmhatune.measure.contender import DUEL, FINAL, Contender, Pace
from fmhatune.operations import flops_of
from fmhatune.records import Timing, Verdict
from fmhatune.workers.fork_server import ForkServer, Worker, WorkerLost
from fmhatune_kernels.problem import Problem

_START_SECONDS, _RACE_SECONDS = 180, 10


class Gpu(Device):
    """A local card, which holds one problem at a time.

    A call that loses its worker raises `WorkerLost`, and the next call gets a new one. If no new one can start, the
    card has failed and no kernel is blamed: the call raises `CardFailed`.
    """

    worker_class = "fmhatune.devices.gpu_worker:GpuWorker"
    patience_seconds = 60.0

    def __init__(self, card: Card, patience_seconds: float | None = None) -> None:
        self.card, self.patience_seconds = card, patience_seconds or self.patience_seconds
        env = {"CUDA_VISIBLE_DEVICES": card.uuid, "NVIDIA_TF32_OVERRIDE": "0"}
        self._fork_server = ForkServer([self.worker_class.partition(":")[0]], env)
        self._worker: Worker | None = None
        self._problem: Problem | None = None
        self._closed = False

    def _ready(self, problem: Problem) -> Worker:
        if self._worker is None or not self._worker.alive:
            self._worker, self._problem = Worker(self._fork_server), None
        if problem != self._problem:
            self.require_room(problem)
            timeout = _START_SECONDS + flops_of(problem) / 1e12
            try:
                self._worker.call(self.worker_class, problem, self.card.uuid, timeout=timeout, keep=True)
            except WorkerLost as lost:
                if self._problem and not self._closed:  # What an earlier problem left in the worker may be the cause.
                    return self._ready(problem)
                raise CardFailed(f"the {self.card.name} could not be made ready: {lost}") from None
            self._problem = problem
        return self._worker

    def _require_working(self, problem: Problem) -> None:
        """Replaces a lost worker at once, which tells a kernel's fault from the card's."""
        try:
            if not self._closed:
                self._ready(problem)
        except CardFailed as failure:
            failure.during_a_call = True
            raise

    def _call(self, problem: Problem, method: str, *arguments: Any, launches: int = 4, seconds: float = 0) -> Any:
        """Calls a method of the GPU worker.

        The time limit grows with the work, at a rate that the slowest honest kernel beats many times over.
        """
        timeout = self.patience_seconds + seconds + launches * flops_of(problem) / 10e12
        with exclusive(self.card.uuid):
            try:
                return self._ready(problem).call(method, *arguments, timeout=timeout)
            except WorkerLost:
                self._require_working(problem)
                raise

    def versions(self, problem: Problem) -> dict[str, str]:
        return dict(self._call(problem, ".versions"))

    def refusal(self, problem: Problem, contender: Contender) -> str | None:
        users = script_in(contender.folder) is not None
        reason: str | None = self._call(problem, ".refusal", contender, seconds=0 if users else _START_SECONDS)
        if reason and users:  # It may have written over the inputs before it gave up.
            self._dismiss()
        return reason

    def _verdict(self, request: str, problem: Problem, contender: Contender) -> Verdict:
        try:
            verdict: Verdict = self._call(problem, f".{request}", contender)
        except WorkerLost as lost:
            return Verdict(lost.status, None, str(lost))
        if verdict.status != "ok":  # It may have written over the reference.
            self._dismiss()
        return verdict

    def _dismiss(self) -> None:
        if self._worker:
            self._worker.close()

    def race(self, problem: Problem, contenders: Sequence[Contender], pace: Pace) -> list[Timing]:
        replays = 1 + 3 * bool(pace.turn_seconds)  # that a turn may take beyond its seconds
        launches = len(contenders) * (pace.rounds * replays + 4)
        seconds = _RACE_SECONDS + pace.least_seconds(len(contenders))
        return list(self._call(problem, ".race", contenders, pace, launches=launches, seconds=seconds))

    def joules(self, problem: Problem, contender: Contender) -> float | None:
        try:
            energy: float | None = self._call(problem, ".joules", contender, launches=10, seconds=_RACE_SECONDS)
        except WorkerLost:
            return None
        return energy

    def matrix_tflops(self, problem: Problem, timing: str) -> float:
        return float(self._call(problem, ".matrix_tflops", FINAL[timing], seconds=_RACE_SECONDS))

    def read_gb_per_s(self, problem: Problem, timing: str) -> float | None:
        try:
            return float(self._call(problem, ".read_gb_per_s", DUEL[timing], seconds=_RACE_SECONDS))
        except WorkerLost:
            return None

    def close(self) -> None:
        self._closed = True
        self._dismiss()
        self._fork_server.close()
