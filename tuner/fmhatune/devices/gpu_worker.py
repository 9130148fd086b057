"""The GPU's side of a device. It runs in a worker, which is replaced when a kernel faults or hangs."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import torch

from fmhatune.build.script import script_in
from fmhatune.check.gate import Gate
from fmhatune.devices.allocation_start import AtAllocationStart
from fmhatune.devices.replayed import Replayed
from fmhatune.errors import UsageError
from fmhatune.launch.call import DTYPES, Fault, Kernel
from fmhatune.launch.function import FunctionKernel, kernel_of, launcher_of
from fmhatune.launch.on_gpu import GpuKernel, require_cuda_13
from fmhatune.measure import bandwidth
from fmhatune.measure.contender import OURS, Contender, Pace
from fmhatune.measure.race import Stopwatch, joules, race, race_in_long_turns
from fmhatune.measure.rotation import Rotation, record
from fmhatune.measure.telemetry import Telemetry
from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune.peers.kernels import peer_for
from fmhatune.records import Timing, Verdict
from fmhatune_kernels.problem import Problem

_KEPT_GRAPHS = 32
_MATRIX, _PRODUCTS = 8192, 3


def _one_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class GpuWorker:
    """Checks and times kernels on the card, where it keeps one problem's inputs and right answers."""

    def __init__(self, problem: Problem, uuid: str) -> None:
        require_cuda_13()
        if not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} cannot use the GPU: `tune doctor` says what is missing")
        torch.set_float32_matmul_precision("highest")
        self._problem, self._uuid, self._busy_until = problem, uuid, -math.inf
        self._graph = lru_cache(_KEPT_GRAPHS)(lambda contender: self._rotation.record(self._kernel(contender)))
        hard_cases = operation_of(problem.spec).checks().hard_cases(problem.spec)
        try:
            self._gate = Gate([Case("the problem", problem, zeroed=True), *hard_cases], torch.device("cuda"))
        except torch.OutOfMemoryError:
            raise UsageError(f"the shape is too large for the card's free memory: {problem}") from None

    @cached_property
    def _rotation(self) -> Rotation:
        return Rotation(self._problem, self._gate.cases[0].call)

    def _kernel(self, contender: Contender) -> Kernel:
        if script := script_in(contender.folder):
            return kernel_of(script, self._gate.cases[0].case)
        if contender.folder and contender.maker != "fa4":
            return GpuKernel(contender.folder)
        return peer_for(contender.maker, contender.folder, self._problem)

    def versions(self) -> dict[str, str]:
        cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
        return {"torch_version": str(torch.__version__), "cudnn_version": str(cudnn)}

    def check(self, contender: Contender) -> Verdict:
        """Puts a contender through the gate.

        A peer is built for the one problem, so it is checked on that case alone.
        """
        kernel, first, script = self._kernel(contender), self._gate.cases[0], script_in(contender.folder)
        if contender.maker != OURS:
            verdict = first.run(kernel, peer=True)
        elif script:
            fit = partial(launcher_of(script).fitted, problem=self._problem)
            verdict = self._gate.judge_fitted(partial(kernel_of, script), fit)
        else:
            return self._gate.judge(kernel)
        return self._as_timed(kernel, verdict) if isinstance(kernel, FunctionKernel) else verdict

    def _as_timed(self, function: FunctionKernel, verdict: Verdict) -> Verdict:
        """A function's verdict, once it has also been right in a CUDA graph. A race times only what a graph holds."""
        first = self._gate.cases[0]
        if verdict.status != "ok":
            ignored = " or ".join(function.ignored(first.call))
            return replace(verdict, detail=f"{verdict.detail}; it takes no keyword {ignored}") if ignored else verdict
        try:
            graph = Replayed(function, first.call)
        except RuntimeError as error:
            return Verdict("crashed", None, f"it cannot be captured in a CUDA graph, to be timed: {_one_line(error)}")
        replayed = first.run(graph, peer=True)
        return verdict if replayed.status == "ok" else replace(replayed, detail=f"in a CUDA graph, {replayed.detail}")

    def check_at_allocation_start(self, contender: Contender) -> Verdict:
        return self._gate.cases[0].run(AtAllocationStart(self._kernel(contender)))

    def refusal(self, contender: Contender) -> str | None:
        """Why a peer will not take the problem, if it will not."""
        try:
            self._kernel(contender)(self._gate.cases[0].call)
        except Fault:  # The gate will find it again.
            return None
        except (RuntimeError, ValueError, TypeError, ImportError) as error:
            torch.cuda.synchronize()  # A fault, unlike a refusal, is raised again here.
            return _one_line(error)
        return None

    def matrix_tflops(self, pace: Pace) -> float:
        a, b, c = torch.randn(3, _MATRIX, _MATRIX, device="cuda", dtype=DTYPES[self._problem.dtype])
        graph = record(lambda: torch.mm(a, b.T, out=c), lambda: [torch.mm(a, b.T, out=c) for _ in range(_PRODUCTS)])
        [(samples, _)] = self._race([graph], pace)
        return _PRODUCTS * 2 * _MATRIX**3 / statistics.median(samples) / 1e6

    def read_gb_per_s(self, pace: Pace) -> float:
        return bandwidth.read_gb_per_s(pace)

    def joules(self, contender: Contender) -> float | None:
        energy = joules(self._graph(contender), Telemetry(self._uuid).joules, Stopwatch())
        return energy and energy / len(self._rotation.calls)

    def _race(self, graphs: Sequence[torch.cuda.CUDAGraph], pace: Pace) -> list[tuple[list[float], Telemetry]]:
        """Each graph's samples, and the card's sensors while they were taken."""
        if pace.turn_seconds:
            telemetries = [Telemetry(self._uuid) for _ in graphs]
            rounds = race_in_long_turns(graphs, pace, [each.read for each in telemetries], Stopwatch())
        else:
            telemetries = [Telemetry(self._uuid)] * len(graphs)
            rounds = race(graphs, pace, telemetries[0].read, Stopwatch())
        return list(zip(rounds, telemetries, strict=True))

    def race(self, contenders: Sequence[Contender], pace: Pace) -> list[Timing]:
        calls, graphs = len(self._rotation.calls), [self._graph(contender) for contender in contenders]
        if pace.thrifty:
            pace = replace(pace, heat_seconds=min(pace.heat_seconds, (time.monotonic() - self._busy_until) / 2))
        raced = self._race(graphs, pace)
        self._busy_until = time.monotonic()
        return [telemetry.beside([round(sample / calls, 3) for sample in samples]) for samples, telemetry in raced]
