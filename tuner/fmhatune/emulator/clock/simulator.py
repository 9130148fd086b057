"""Runs the cycle-level simulator of an SM, whose sources are in native/. The structures are those of native/model.h."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator.toolchain import native_library

NONE = 0xFFFFFFFF
_SOURCES = Path(__file__).with_name("native")
_FLAGS = ("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden")


class Action(IntEnum):
    COMPUTE = 0
    SHARED = 1
    LOAD = 2
    STORE = 3
    COPY_IN = 4
    COMMIT_COPIES = 5
    AWAIT_COPIES = 6
    FENCE = 7
    POLL = 8
    SIGNAL = 9
    SIGNAL_AFTER_COPIES = 10
    BARRIER = 11
    WARPGROUP_MMA = 12
    AWAIT_MMAS = 13
    TENSOR_MMA = 14
    COMMIT = 15
    BULK_LOAD = 16
    BULK_STORE = 17


class Unit(IntEnum):
    """Their names in lower case are the ones that users see."""

    FMA = 0
    ALU = 1
    UNIFORM = 2
    EXP = 3
    TMEM = 4
    TENSOR = 5
    ISSUE = 6
    SMEM = 7
    TMA = 8
    L2 = 9
    DRAM = 10


NO_UNIT = len(Unit)


class Step(NamedTuple):
    """One instruction as the simulator takes it."""

    place: int = NONE
    event: int = NONE
    busy: float = 0
    passes: float = 0
    port_bytes: float = 0
    l2_bytes: float = 0
    dram_bytes: float = 0
    latency: int = 0
    action: Action = Action.COMPUTE
    pipe: int = NO_UNIT
    stall: int = 1
    yields: bool = False
    result_scoreboard: int = 7
    operand_scoreboard: int = 7
    awaits: int = 0
    even_reads: int = 0
    odd_reads: int = 0
    queue_depth: int = 0
    closes_group: bool = False
    paired: bool = False


_STEP = np.dtype(list(zip(Step._fields, ["u4"] * 2 + ["f4"] * 5 + ["u2"] + ["u1"] * 12, strict=True)), align=True)
_SPAN = np.dtype(
    [(name, "i8") for name in ("start", "end", "cause_issued")]
    + [(name, "u4") for name in ("cause_warp", "cause_event", "warp", "event")]
    + [(name, "u1") for name in ("action", "cause_action", "unit")],
    align=True,
)


class Constants(NamedTuple):
    """What the simulator needs of a `Machine`, with this SM's shares of the bandwidths in bytes a cycle."""

    operand_release: float
    special_queue: float
    load_store_queue: float
    least_shared_share: float
    mma_issue_share: float
    special_beside_mma: float
    remote_signal: float
    wake_up: float
    cached_instructions: float
    instruction_line: float
    line_fetch: float
    load_bytes: float
    store_bytes: float
    l2_load_bytes: float
    l2_store_bytes: float
    dram_bytes: float
    first_copy: float
    store_backlog: float
    cta_turnover: float


class Script(NamedTuple):
    """What one warp does: the numbers of its routes, and its records of events and phases."""

    routes: NDArray[np.uint32]
    records: NDArray[np.void]


class Simulation(NamedTuple):
    """Times are in cycles from the start, and -1 for what never came to pass because a trace was cut short."""

    route_ends: list[NDArray[np.int64]]  # For each warp.
    cluster_starts: NDArray[np.int64]
    cluster_ends: NDArray[np.int64]
    busy: NDArray[np.float64]  # The cycles of each unit of the first SM.
    spans: NDArray[np.void]


_DeliverSpans = ctypes.CFUNCTYPE(None, c_void_p, c_uint64)


class _Job(ctypes.Structure):
    _fields_ = (
        ("constants", c_double * len(Constants._fields)),
        ("steps", c_void_p),
        ("route_starts", c_void_p),
        ("code_size", c_uint64),
        ("warps", c_void_p),
        ("clusters", c_uint64),
        ("ctas_per_cluster", c_uint64),
        ("warps_per_cta", c_uint64),
        ("resident", c_uint64),
        ("cluster_starts", c_void_p),
        ("cluster_ends", c_void_p),
        ("busy", c_void_p),
        ("deliver_spans", _DeliverSpans),
    )


@cache
def library() -> ctypes.CDLL:
    """The first call on a machine compiles it, in a few seconds."""
    return native_library("clock.so", _SOURCES, _FLAGS)


def simulate(
    constants: Constants,
    routes: Sequence[Sequence[Step]],
    code_size: int,
    clusters: Sequence[Sequence[Script]],
    ctas_per_cluster: int,
    resident: int,
) -> Simulation:
    """Runs the clusters in turn, `resident` at a time, on as many SMs as one of them has CTAs."""
    steps = np.array([step for route in routes for step in route], _STEP)
    route_starts = np.cumsum([0, *map(len, routes)], dtype=np.uint32)
    scripts = [script for cluster in clusters for script in cluster]
    route_ends = [np.full(len(script.routes), -1, np.int64) for script in scripts]
    warps = np.array(
        [
            (numbers.ctypes.data, len(numbers), records.ctypes.data, len(records), ends.ctypes.data)
            for (numbers, records), ends in zip(scripts, route_ends, strict=True)
        ],
        np.uint64,
    )
    starts, ends = np.full((2, len(clusters)), -1, np.int64)
    busy = np.zeros(len(Unit))
    spans: list[bytes] = []
    job = _Job(
        constants=tuple(constants),
        steps=steps.ctypes.data,
        route_starts=route_starts.ctypes.data,
        code_size=code_size,
        warps=warps.ctypes.data,
        clusters=len(clusters),
        ctas_per_cluster=ctas_per_cluster,
        warps_per_cta=len(clusters[0]) // ctas_per_cluster,
        resident=resident,
        cluster_starts=starts.ctypes.data,
        cluster_ends=ends.ctypes.data,
        busy=busy.ctypes.data,
        deliver_spans=_DeliverSpans(lambda data, count: spans.append(ctypes.string_at(data, count * _SPAN.itemsize))),
    )
    library().simulate(ctypes.byref(job))
    return Simulation(route_ends, starts, ends, busy, np.frombuffer(spans[0], _SPAN))
