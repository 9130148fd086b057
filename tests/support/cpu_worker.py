"""The GPU's worker on a CPU, for kernels that are Python functions. The gate is real, and the times are made up."""

import torch

from fmhatune.build.script import script_in
from fmhatune.check.gate import Gate
from fmhatune.devices import gpu_worker
from fmhatune.measure.contender import OURS
from fmhatune.operations.forward.cases import hard_cases
from fmhatune.operations.operation import Case
from fmhatune.records import Timing


class CpuWorker(gpu_worker.GpuWorker):
    """A launcher takes 100 us at a chunk of 64, and 120 otherwise. A function takes 150."""

    def __init__(self, problem, uuid):
        torch.cuda.synchronize = lambda: None
        gpu_worker.Replayed = lambda kernel, call: kernel
        self._problem = problem
        self._gate = Gate([Case("the problem", problem), hard_cases(problem.spec)[1]], torch.device("cpu"))

    def refusal(self, contender):
        return "it needs a GPU" if contender.maker in ("cudnn", "flash") else super().refusal(contender)

    def race(self, contenders, pace):
        scripts = [script_in(contender.folder) for contender in contenders]
        assert all(script.config for script, each in zip(scripts, contenders, strict=True) if each.maker == OURS)
        times = ({64: 100.0, 32: 120.0}.get(script and script.config.get("chunk"), 150.0) for script in scripts)
        return [Timing([us] * pace.rounds) for us in times]

    def joules(self, contender):
        return None

    def read_gb_per_s(self, pace):
        return 3000.0

    def matrix_tflops(self, pace):
        return 800.0
