"""A Python function's outputs as a replay of a CUDA graph gives them."""

import math

import torch

from fmhatune.launch.call import Call, Kernel
from fmhatune.measure.rotation import record


class Replayed:
    """One call, captured. It shows up a function that would seem fast because it keeps its answer or its stream."""

    def __init__(self, kernel: Kernel, call: Call) -> None:
        self.signature, self.sm_count = kernel.signature, kernel.sm_count
        self._outputs: dict[str, torch.Tensor] = {}
        self._graph = record(lambda: kernel(call), lambda: self._outputs.update(kernel(call) or {}))

    def __call__(self, call: Call) -> dict[str, torch.Tensor]:
        for output in self._outputs.values():
            output.fill_(math.nan)
        self._graph.replay()
        return self._outputs
