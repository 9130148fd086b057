"""The emulator's side of a device. It runs in a worker, so that several variants are checked at once."""

from dataclasses import replace
from pathlib import Path

import torch

from fmhatune import emulator
from fmhatune.check.gate import Gate
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import Explanation
from fmhatune.estimate.modelled import explanation_of, time_ours
from fmhatune.launch.call import completed
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune.records import Verdict
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import with_role

_CPU = torch.device("cpu")


def launches_of(folder: Path, problem: Problem) -> list[emulator.Launch]:
    """The launches of a call on the problem, with random inputs and with outputs that are all NaN."""
    kernel = EmulatedKernel(folder)
    inputs = operation_of(problem.spec).checks().make_call(Case("the problem", problem), _CPU)
    call = completed(kernel.signature, inputs, kernel.sm_count)
    for output in with_role(kernel.signature, "output"):
        call[output.name].view(torch.uint8).fill_(255)
    return kernel.launches(call)


def model(folder: Path, problem: Problem) -> Explanation:
    return explanation_of(time_ours(folder, problem))


def check(folder: Path, spec: Spec, problem: Problem | None = None, strict: bool = True) -> Verdict:
    """Puts a kernel through the hard cases, which stand for a real shape.

    Given a problem, it also times a kernel that passes on the model. One that the model refuses has still passed.
    """
    verdict = Gate(operation_of(spec).checks().hard_cases(spec), _CPU).judge(EmulatedKernel(folder, strict=strict))
    if problem is None or verdict.status != "ok":
        return verdict
    try:
        return replace(verdict, modelled=model(folder, problem))
    except UsageError as refusal:
        return replace(verdict, detail=f"it has no modelled speed: {refusal}")


def dump(folder: Path, problem: Problem, into: Path) -> None:
    """Writes the problem's launch folder, on random inputs. Several launches get a numbered folder each."""
    first, *later = launches_of(folder, problem)
    if not later:
        emulator.save_launch(first, into)
        return
    for number, launch in enumerate([first, *later], 1):
        emulator.save_launch(launch, into / str(number))
        emulator.run(launch)  # The next launch reads what this one leaves.
