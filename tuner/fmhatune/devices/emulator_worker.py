"""The emulator's side of a device. It runs in a worker, so that several variants are checked at once."""

from pathlib import Path

import torch

from fmhatune import emulator
from fmhatune.check.cases import DTYPES, Case, hard_cases, make_inputs
from fmhatune.check.gate import Gate
from fmhatune.records import Verdict
from fmhatune.runtime.call import Call
from fmhatune.runtime.emulated import EmulatedKernel, capture
from fmhatune_kernels.problem import Problem, Spec

_CPU = torch.device("cpu")


def check(folder: Path, spec: Spec) -> Verdict:
    """A real shape would take hours, so the hard cases stand for it."""
    return Gate(hard_cases(spec), _CPU).judge(EmulatedKernel(folder))


def dump(folder: Path, problem: Problem, into: Path) -> None:
    """Writes the launch of the problem as given, on random inputs."""
    case = Case("the problem", problem)
    q, k, v = make_inputs(case, _CPU)
    o = torch.full(q.shape, torch.nan, dtype=DTYPES[problem.dtype])
    lse = torch.full((problem.batch, problem.heads, problem.seq), torch.nan)
    emulator.save_launch(capture(folder, Call(q, k, v, o, lse, case.softmax_scale, problem.lse)), into)
