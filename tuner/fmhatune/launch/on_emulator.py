"""Runs a compiled kernel on CPU tensors, in the emulator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fmhatune.emulator as emulator
from fmhatune.build.artifact import read_artifact
from fmhatune.launch.call import Call, Fault, completed, positional
from fmhatune.operations import operation_of
from fmhatune.records import Status

SM_COUNT = 4  # Few, so that persistent CTAs take several tiles of a small problem.
_STATUS: dict[str, Status] = {
    "deadlock": "timeout",
    "step_limit": "timeout",
    "misaligned": "crashed",
    "invalid": "crashed",
    "bounds": "crashed",
    "trap": "crashed",
    "unsupported": "crashed",
}


class EmulatedKernel:
    """The kernel in an artifact's folder. Each launch takes the next seed, so runs order their warps differently.

    A real binary fuses its multiplications and additions in one way only, so no seed changes that: `fuse` holds for
    every launch. A kernel whose result does not depend on timing then gives the same bits with every seed.
    """

    sm_count = SM_COUNT

    def __init__(self, folder: Path, seed: int = 0, strict: bool = True, fuse: bool = True) -> None:
        artifact = read_artifact(folder)
        self.signature = artifact.signature
        self._same_bits = operation_of(artifact.variant.spec).same_bits(artifact.variant.spec)
        self._folder, self._seed, self._strict, self._fuse = folder, seed, strict, fuse
        self.outcomes: list[emulator.Outcome] = []

    def launches(self, call: Call) -> list[emulator.Launch]:
        """The launches that the kernel's host code makes for the call, in order. None has run."""
        return self._capture(positional(self.signature, completed(self.signature, call, self.sm_count)))

    def __call__(self, call: Call) -> None:
        self._run(self.launches(call))

    def entry_point(self, *arguments: Any) -> None:
        """Takes what the compiled entry point takes on a GPU."""
        self._run(self._capture(arguments))

    def _capture(self, arguments: Sequence[Any]) -> list[emulator.Launch]:
        names = [argument.name for argument in self.signature if argument.is_tensor]
        return emulator.capture_all(self._folder, arguments, names)

    def _run(self, launches: Sequence[emulator.Launch]) -> None:
        outcome = None
        for launch in launches:
            outcome = emulator.run(
                launch,
                seed=self._seed + len(self.outcomes),
                strict=self._strict,
                fuse=self._fuse,
                after=outcome,
                sm_count=self.sm_count,
                ordered_sums=self._same_bits,
            )
            self.outcomes.append(outcome)
            for finding in outcome.findings:
                raise Fault(_STATUS.get(finding.kind, "wrong"), f"{finding.kind}: {finding.message}")
