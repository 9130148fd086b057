"""Runs chosen clusters of a launch and records what their warps do, for the timing model. See native/trace.h."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint64, c_void_p
from dataclasses import fields
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator.core import STEP_LIMIT, Deliver, blank_counts, call_core
from fmhatune.emulator.launch import Launch
from fmhatune.emulator.outcome import Counts
from fmhatune.errors import UsageError

RECORD = np.dtype([("kind", np.uint32), ("subject", np.uint32), ("lanes", np.uint32)])
_SUMS = ("runs", "buffer", "lowest", "highest", *(unit.name for unit in fields(Counts)))
_TOTALS = np.dtype([*((name, np.int64) for name in _SUMS), ("operands", np.uint32, 4)])


class Treatment(IntEnum):
    """What becomes of an instruction in a traced run."""

    KEEP = 0
    DROP = 1
    JUMP = 2
    ONES = 3
    ZEROS = 4
    MEASURE = 5
    EVENT = 6
    POLL = 7


class RecordKind(IntEnum):
    BLOCK = 0
    EVENT = 1
    SIGNAL = 2
    AWAIT = 3
    CUT = 4


class Instruction(NamedTuple):
    """A decoded PTX instruction. Registers are numbered slots of 32 bits."""

    opcode: str
    line: int
    guard: int | None
    targets: tuple[int, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Edit(NamedTuple):
    """A treatment for each instruction, and the first instruction of each basic block."""

    treatments: Sequence[Treatment]
    block_starts: Sequence[int]


class Trace(NamedTuple):
    """Each warp's records, cluster by cluster, and the summed work of each measured instruction."""

    clusters: list[list[NDArray[np.void]]]
    totals: NDArray[np.void]


class _Order(ctypes.Structure):
    _fields_ = (
        ("treatments", c_void_p),
        ("block_starts", c_void_p),
        ("block_count", c_uint64),
        ("clusters", c_void_p),
        ("cluster_count", c_uint64),
        ("cluster_steps", c_uint64),
        ("all_steps", c_uint64),
        ("visits", c_void_p),
        ("warp", c_uint64),
        ("alone", c_uint64),
        ("totals", c_void_p),
        ("deliver", Deliver),
    )


def instructions(launch: Launch) -> list[Instruction]:
    """The launch's code, as the emulator runs it."""
    texts: list[bytes] = []
    call_core("list_code", launch, Deliver(lambda data, size: texts.append(ctypes.string_at(data, size))))
    code = []
    for line in texts[0].decode().splitlines():
        opcode, *lists = line.split(";")
        place, guard, targets, reads, writes = [tuple(map(int, numbers.split())) for numbers in lists]
        code.append(Instruction(opcode, place[0], guard[0] if guard else None, targets, reads, writes))
    return code


def _run(launch: Launch, edit: Edit, clusters: Sequence[int], **settings: int) -> list[bytes]:
    treatments = np.array(edit.treatments, np.uint8)
    starts = np.array([*edit.block_starts, len(treatments)], np.uint32)
    numbers = np.array(clusters, np.uint64)
    delivered: list[bytes] = []
    order = _Order(
        treatments=treatments.ctypes.data,
        block_starts=starts.ctypes.data,
        block_count=len(edit.block_starts),
        clusters=numbers.ctypes.data,
        cluster_count=len(numbers),
        deliver=Deliver(lambda data, size: delivered.append(ctypes.string_at(data, size))),
        **settings,
    )
    counts = blank_counts(launch)
    for finding in call_core(
        "trace", launch, ctypes.byref(order), step_limit=2 * STEP_LIMIT, counts=counts.ctypes.data
    ):
        raise UsageError(f"a kernel with a fault cannot be timed: {finding.kind}: {finding.message}")
    return delivered


def record(launch: Launch, edit: Edit, clusters: Sequence[int], cluster_steps: int, all_steps: int) -> Trace:
    """Runs the clusters in turn, each for at most `cluster_steps`, and starts none after `all_steps`."""
    totals = np.zeros(len(edit.treatments), _TOTALS)
    delivered = _run(
        launch, edit, clusters, cluster_steps=cluster_steps, all_steps=all_steps, totals=totals.ctypes.data
    )
    warps = [np.frombuffer(records, RECORD) for records in delivered]
    size = int(np.prod(launch.cluster)) * blank_counts(launch).shape[1]
    return Trace([warps[first : first + size] for first in range(0, len(warps), size)], totals)


def count_visits(
    launch: Launch, edit: Edit, clusters: Sequence[int], warp: int, alone: bool, all_steps: int
) -> NDArray[np.uint32]:
    """How often one warp enters each basic block: a row for each of the clusters that start within `all_steps`."""
    visits = np.zeros((len(clusters), len(edit.block_starts)), np.uint32)
    settings = {"cluster_steps": STEP_LIMIT, "all_steps": all_steps, "warp": warp, "alone": alone}
    return visits[: len(_run(launch, edit, clusters, visits=visits.ctypes.data, **settings))]
