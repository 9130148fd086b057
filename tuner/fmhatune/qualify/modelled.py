"""Asks the timing model for a kernel's cycles. It runs in a worker, on the CPU."""

from pathlib import Path

from fmhatune.estimate.modelled import time_ours
from fmhatune_kernels.problem import Problem


def modelled_cycles(kernel_folder: Path, problem: Problem) -> dict[str, int]:
    """The cycles of one call on the model, and the SMs of the card that it models."""
    timings = time_ours(kernel_folder, problem)
    return {"modelled_cycles": sum(each.cycles for each in timings), "modelled_sms": timings[0].setting.machine.sms}
