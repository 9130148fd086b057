"""Runs a compiled kernel on CPU tensors, in the emulator."""

from pathlib import Path

import torch

import fmhatune.emulator as emulator
from fmhatune.records import Status
from fmhatune.runtime.call import TENSOR_NAMES, Call, Fault

_SM_COUNT = 4  # Few, so that persistent blocks take several tiles of a small problem.
_STATUS: dict[str, Status] = {
    "deadlock": "timeout",
    "step_limit": "timeout",
    "misaligned": "crashed",
    "invalid": "crashed",
    "bounds": "crashed",
    "trap": "crashed",
    "unsupported": "crashed",
}


def capture(folder: Path, call: Call) -> emulator.Launch:
    arguments = call.arguments(_SM_COUNT)
    return emulator.capture(folder, arguments, TENSOR_NAMES[: sum(map(torch.is_tensor, arguments))])


class EmulatedKernel:
    """Each call takes the next seed, so two runs order their warps and copies differently."""

    def __init__(self, folder: Path, seed: int = 0, strict: bool = True) -> None:
        self._folder, self._seed, self._strict = folder, seed, strict
        self.outcomes: list[emulator.Outcome] = []

    def __call__(self, call: Call) -> None:
        outcome = emulator.run(capture(self._folder, call), seed=self._seed + len(self.outcomes), strict=self._strict)
        self.outcomes.append(outcome)
        for finding in outcome.findings:
            raise Fault(_STATUS.get(finding.kind, "wrong"), f"{finding.kind}: {finding.message}")
