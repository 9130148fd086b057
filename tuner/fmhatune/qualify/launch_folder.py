"""Writes the launch folder of a variant that failed. It runs in a worker, on the CPU."""

from pathlib import Path

import torch

from fmhatune import emulator
from fmhatune.check.gate import PreparedCase
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations import bytes_of, operation_of
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem

_MOST_BYTES = 2 * 2**20  # of a problem whose tensors are worth sending


def _case_for(problem: Problem, detail: str) -> Case:
    """The hard case that the gate's `detail` names. Failing that, the problem if it is small, or else the first."""
    hard_cases = operation_of(problem.spec).checks().hard_cases(problem.spec)
    unnamed = Case("the problem", problem) if bytes_of(problem) <= _MOST_BYTES else hard_cases[0]
    return next((case for case in hard_cases if detail.startswith(f"{case.name}:")), unnamed)


def write_launch_folder(kernel_folder: Path, problem: Problem, detail: str, into: Path) -> str:
    """Writes the first launch of the case that best stands for the failure, and gives the case's name."""
    case = _case_for(problem, detail)
    launches = EmulatedKernel(kernel_folder).launches(PreparedCase(case, torch.device("cpu")).call)
    emulator.save_launch(launches[0], into)
    return case.name
