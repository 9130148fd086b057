"""Puts a built kernel's call on a problem to the emulator's timing model."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from fmhatune import emulator
from fmhatune.build.artifact import read_artifact
from fmhatune.emulator import clock
from fmhatune.emulator.launch import untouched_zeros
from fmhatune.estimate.explanation import CHECKED, Explanation, Part
from fmhatune.estimate.timeline import short_timeline
from fmhatune.launch.call import Call, completed
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune.peers import fa4_build
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import Signature, signature_of

_MOST_PREPARING_CTAS = 8


def _blank_call(problem: Problem, signature: Signature, machine: clock.Machine) -> Call:
    """A call on zeros. A row's maximum then settles in its first KV tile, as it nearly does with random scores."""
    inputs = (
        operation_of(problem.spec).checks().make_call(Case("the problem", problem, blank=True), torch.device("cpu"))
    )
    return completed(signature, inputs, machine.sms, untouched_zeros)


def _time(launches: Sequence[tuple[emulator.Launch, Path]], machine: clock.Machine) -> list[clock.Timing]:
    """Times a call's launches in turn. Each comes with the folder of its object file."""
    timings: list[clock.Timing] = []
    for launch, folder in launches:
        cubin = clock.cubin_in((folder / "kernel.o").read_bytes(), launch.ptx)
        timing = clock.time_launch(launch, cubin, machine, after=timings[-1] if timings else None)
        timings.append(timing)
        is_small = timing.sample.whole and math.prod(launch.grid) <= _MOST_PREPARING_CTAS
        if is_small and len(timings) < len(launches):  # It may deal out the work of the next.
            emulator.run(launch)
    return timings


def time_ours(folder: Path, problem: Problem, machine: clock.Machine | None = None) -> list[clock.Timing]:
    """A timing for each launch of the artifact in the folder."""
    kernel, machine = EmulatedKernel(folder), machine or clock.machine_for(read_artifact(folder).variant.arch)
    launches = kernel.launches(_blank_call(problem, kernel.signature, machine))
    return _time([(launch, folder) for launch in launches], machine)


def time_fa4(folder: Path, problem: Problem, machine: clock.Machine) -> list[clock.Timing]:
    """Likewise for a folder that `fa4_build` wrote."""
    call = _blank_call(problem, signature_of(problem.spec), machine)
    steps = fa4_build.launches(folder, call, untouched_zeros)
    return _time([(launch, step.code) for step in steps for launch in step.capture()], machine)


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
