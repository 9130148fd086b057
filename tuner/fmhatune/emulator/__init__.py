"""Runs PTX for Hopper and Blackwell on a CPU, and looks for deadlocks, races and bad accesses. See docs/emulator.md."""

from fmhatune.emulator.capture import Pointer, capture, capture_all
from fmhatune.emulator.core import STEP_LIMIT, run
from fmhatune.emulator.folder import load_launch, save_launch
from fmhatune.emulator.from_triton import triton_launch
from fmhatune.emulator.launch import Buffer, Launch
from fmhatune.emulator.outcome import Counts, Finding, Outcome

__all__ = [
    "STEP_LIMIT",
    "Buffer",
    "Counts",
    "Finding",
    "Launch",
    "Outcome",
    "Pointer",
    "capture",
    "capture_all",
    "load_launch",
    "run",
    "save_launch",
    "triton_launch",
]
