"""The emulator's side of a device. It runs in a worker, so that several variants are checked at once."""

from dataclasses import replace
from pathlib import Path

import torch

from fmhatune import emulator
from fmhatune.check.cases import Case, hard_cases, make_inputs, problem_for
from fmhatune.check.gate import Gate
from fmhatune.records import Verdict
from fmhatune.runtime.call import Call
from fmhatune.runtime.emulated import EmulatedKernel, capture
from fmhatune_kernels.anatomy import Anatomy, Work
from fmhatune_kernels.problem import Problem, Spec

_CPU = torch.device("cpu")
_FEW_STEPS, _MORE_STEPS = 2, 6
_NO_WAITING = 2  # the seed at which asynchronous work finishes at once


def _call(problem: Problem) -> Call:
    case = Case("the problem", problem)
    q, k, v = make_inputs(case, _CPU)
    lse = torch.full((q.shape[0], problem.heads, q.shape[1]), torch.nan)
    return Call(q, k, v, torch.full_like(q, torch.nan), lse, case.softmax_scale, problem.lse, None, case.extras(_CPU))


def count_work(folder: Path, spec: Spec, kernel: Anatomy) -> Work:
    """One step's: the counts for one tile over many keys, less those over fewer."""
    span, totals = kernel.rows * kernel.ctas, []
    for steps in (_FEW_STEPS, _FEW_STEPS + _MORE_STEPS):
        keys = (span // kernel.keys + steps) * kernel.keys
        problem = problem_for(spec, span, keys, window=(keys, 0), softcap=30.0)
        totals.append(emulator.run(capture(folder, _call(problem)), seed=_NO_WAITING).counts.totals())
    step = {unit: (totals[1][unit] - totals[0][unit]) / _MORE_STEPS / kernel.ctas for unit in totals[0]}
    step["exp"] += step["special"]
    step["shared_bytes"] += kernel.chip.shared_bytes * step["bank_conflicts"]
    return Work(*(step[unit] for unit in Work._fields))


def check(folder: Path, spec: Spec, kernel: Anatomy | None = None, strict: bool = True) -> Verdict:
    """A real shape is too large, so the hard cases stand for it. Given the kernel's anatomy, it counts its work too."""
    verdict = Gate(hard_cases(spec), _CPU).judge(EmulatedKernel(folder, strict=strict))
    return replace(verdict, work=count_work(folder, spec, kernel)) if kernel and verdict.status == "ok" else verdict


def dump(folder: Path, problem: Problem, into: Path) -> None:
    """Writes the launch of the problem as given, on random inputs."""
    emulator.save_launch(capture(folder, _call(problem)), into)
