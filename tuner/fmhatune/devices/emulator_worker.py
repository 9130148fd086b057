"""The emulator's side of a device. It runs in a worker, so that several variants are checked at once."""

from dataclasses import replace
from pathlib import Path

import torch

from fmhatune import emulator
from fmhatune.check.gate import Gate
from fmhatune.launch.call import completed
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations import operation_of
from fmhatune.operations.forward.cases import problem_for
from fmhatune.operations.operation import Case
from fmhatune.records import Verdict
from fmhatune_kernels.cost import KernelCost, Work
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import with_role

_CPU = torch.device("cpu")
_FEW_STEPS, _MORE_STEPS = 2, 6
_NO_WAITING = 2  # the seed at which asynchronous work finishes at once


def launches_of(folder: Path, problem: Problem) -> list[emulator.Launch]:
    """The launches of a call on the problem, with random inputs and with outputs that are all NaN."""
    kernel = EmulatedKernel(folder)
    inputs = operation_of(problem.spec).checks().make_call(Case("the problem", problem), _CPU)
    call = completed(kernel.signature, inputs, kernel.sm_count)
    for output in with_role(kernel.signature, "output"):
        call[output.name].view(torch.uint8).fill_(255)
    return kernel.launches(call)


def count_work(folder: Path, spec: Spec, kernel: KernelCost) -> Work:
    """The work of one step: the emulator's counts for a work tile over many KV tiles, less those over fewer."""
    span, totals = kernel.rows * kernel.ctas, []
    for steps in (_FEW_STEPS, _FEW_STEPS + _MORE_STEPS):
        keys = (span // kernel.keys + steps) * kernel.keys
        problem = problem_for(spec, span, keys, window=(keys, 0), softcap=30.0)
        totals.append(emulator.run(launches_of(folder, problem)[0], seed=_NO_WAITING).counts.totals())
    step = {unit: (totals[1][unit] - totals[0][unit]) / _MORE_STEPS / kernel.ctas for unit in totals[0]}
    step["exp"] += step["special"]
    step["shared_bytes"] += kernel.chip.shared_bytes * step["bank_conflicts"]
    return Work(*(step[unit] for unit in Work._fields))


def check(folder: Path, spec: Spec, kernel: KernelCost | None = None, strict: bool = True) -> Verdict:
    """Puts a kernel through the hard cases, which stand for a real shape.

    Given the kernel's cost, it counts its work too.
    """
    verdict = Gate(operation_of(spec).checks().hard_cases(spec), _CPU).judge(EmulatedKernel(folder, strict=strict))
    return replace(verdict, work=count_work(folder, spec, kernel)) if kernel and verdict.status == "ok" else verdict


def dump(folder: Path, problem: Problem, into: Path) -> None:
    """Writes the problem's launch folder, on random inputs. Several launches get a numbered folder each."""
    first, *later = launches_of(folder, problem)
    if not later:
        emulator.save_launch(first, into)
        return
    for number, launch in enumerate([first, *later], 1):
        emulator.save_launch(launch, into / str(number))
        emulator.run(launch)  # The next launch reads what this one leaves.
