"""Puts a built kernel's call on a problem to the emulator's timing model."""

import math
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fmhatune import emulator
from fmhatune.build.artifact import read_artifact
from fmhatune.emulator import clock
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import CHECKED, Explanation, Part
from fmhatune.estimate.timeline import short_timeline
from fmhatune.launch.call import Call, completed
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune.peers import fa4_build
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import Signature, signature_of

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which the mmap module names only from Python 3.13 on.


class _UntouchedZeros(TorchFunctionMode):
    """Makes new tensors, random or empty, of zeros that take no memory until they are written.

    The model runs only a few CTAs, so a problem of any size then fits. With scores that are all equal a row's maximum
    settles in its first KV tile, which is nearly what happens with random ones.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.randn, torch.empty):
            return func(*args, **kwargs)
        like = torch.empty(*args, dtype=kwargs.get("dtype"), device="meta")
        size = max(like.numel(), 1) * like.element_size()
        try:
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError as error:
            raise UsageError(f"a tensor of {size / 2**30:,.0f} GiB is too large to model: {error.strerror}") from None
        return torch.frombuffer(pages, dtype=like.dtype)[: like.numel()].view(like.shape)


def _blank_call(problem: Problem, signature: Signature, machine: clock.Machine) -> Call:
    checks = operation_of(problem.spec).checks()
    with _UntouchedZeros():
        return completed(signature, checks.make_call(Case("the problem", problem), torch.device("cpu")), machine.sms)


def _time(launches: Sequence[emulator.Launch], folder: Path, machine: clock.Machine) -> list[clock.Timing]:
    code = (folder / "kernel.o").read_bytes()
    return [clock.time_launch(launch, clock.cubin_in(code, launch.ptx), machine) for launch in launches]


def time_ours(folder: Path, problem: Problem, machine: clock.Machine | None = None) -> list[clock.Timing]:
    """A timing for each launch of the artifact in the folder."""
    kernel, machine = EmulatedKernel(folder), machine or clock.machine_for(read_artifact(folder).variant.arch)
    return _time(kernel.launches(_blank_call(problem, kernel.signature, machine)), folder, machine)


def time_fa4(folder: Path, problem: Problem, machine: clock.Machine) -> list[clock.Timing]:
    """Likewise for a folder that `fa4_build` wrote."""
    call = _blank_call(problem, signature_of(problem.spec), machine)
    with _UntouchedZeros():
        steps = fa4_build.launches(folder, call)
    main, timings = [step.code for step in steps].index(folder), []
    for number, step in enumerate(steps):
        launches = step.capture()
        timings += _time(launches, step.code, machine)
        for launch in launches if number < main else ():  # These are small, and deal out the main kernel's work.
            emulator.run(launch)
    return timings


def explanation_of(timings: Sequence[clock.Timing]) -> Explanation:
    longest = max(timings, key=lambda timing: timing.cycles)
    machine = longest.setting.machine
    return Explanation(
        modelled_us=math.fsum(timing.microseconds for timing in timings),
        cycles=sum(timing.cycles for timing in timings),
        cycles_per_step=longest.cycles_per_step,
        busy=longest.busy,
        chain=[Part(*link) for link in clock.critical_chain(longest)],
        card=machine.card,
        mhz=machine.mhz,
        checked=CHECKED[machine.arch],
        timeline=short_timeline(longest),
    )
