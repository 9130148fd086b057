"""How a whole grid's work falls on the SMs.

One warp of each cluster, the probe, is run with nothing but its branches. How often it enters each basic block tells
how much work the cluster has, at a tiny part of the cost of emulating it.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator import trace
from fmhatune.emulator.clock.cubin import RESERVED_SHARED_BYTES
from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.launch import Launch
from fmhatune.errors import UsageError

_MOST_SURVEYED = 4096
_SURVEY_STEPS = 8_000_000
_PILOT_CLUSTERS, _PILOT_STEPS = 4, 300_000
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SM_REGISTERS, _SM_WARPS, _SM_CTAS = 65536, 64, 32
_SM_SHARED_BYTES = 228 * 1024


class Survey(NamedTuple):
    """`visits` has a row for each cluster that was run, and `rows` says which stands for each cluster of the grid."""

    probe: int
    visits: NDArray[np.uint32]
    rows: NDArray[np.intp]


class Deal(NamedTuple):
    """The clusters of the SM that ends last, in the order in which they start there, and when it ends."""

    clusters: list[int]
    end: float


def warps_per_cta(launch: Launch) -> int:
    return -(-math.prod(launch.block) // 32)


def resident_ctas(launch: Launch, registers: int, static_shared_bytes: int) -> int:
    """How many CTAs an SM has room for."""
    warps = warps_per_cta(launch)
    by_registers = _SM_REGISTERS // 4 // (-(-registers // 8) * 8 * 32) * 4 // warps
    by_shared = _SM_SHARED_BYTES // (launch.smem + static_shared_bytes + RESERVED_SHARED_BYTES)
    if not by_registers:
        raise UsageError(f"an SM has no room for {warps} warps of {registers} registers a thread")
    return max(min(by_registers, by_shared, _SM_WARPS // warps, _SM_CTAS), 1)


def _spread(count: int) -> NDArray[np.intp]:
    """Numbers below `count`, in an order of which every start is spread evenly and is in step with no period."""
    stride = round(count * _GOLDEN_RATIO)
    while math.gcd(stride, count) != 1:
        stride += 1
    return np.arange(min(count, _MOST_SURVEYED)) * stride % count


def _pilot(launch: Launch, flow: Flow, clusters: list[int]) -> tuple[int, set[int]]:
    """The busiest warp of a cluster's first CTA, and the starts of the blocks that are entered, judged by a short run.

    Of warps that do about the same, it is the first.
    """
    sizes, loads, entered = np.array(flow.sizes), np.zeros(warps_per_cta(launch)), set()
    for cluster in trace.record(
        launch, flow.for_trace, clusters[:_PILOT_CLUSTERS], _PILOT_STEPS, _PILOT_STEPS
    ).clusters:
        for warp, records in enumerate(cluster[: len(loads)]):
            blocks = records["subject"][records["kind"] == trace.RecordKind.BLOCK]
            loads[warp] += sizes[blocks].sum()
            entered.update(np.unique(blocks).tolist())
    return int(np.argmax(loads >= 0.9 * loads.max())), {flow.starts[block] for block in entered}


def survey(launch: Launch, flow: Flow) -> Survey:
    """The probe is the warp with the most work. Where a grid is too large, a cluster stands for those nearest to it."""
    count = math.prod(launch.grid) // math.prod(launch.cluster)
    order = _spread(count)
    probe, seen = _pilot(launch, flow, order.tolist())
    edit, alone = flow.for_survey(seen)
    visits = trace.count_visits(launch, edit, order.tolist(), probe, alone, _SURVEY_STEPS)
    ranks = np.argsort(order[: len(visits)])
    surveyed = order[ranks]
    nearest = np.searchsorted((surveyed[1:] + surveyed[:-1]) / 2, np.arange(count))
    return Survey(probe, visits, ranks[nearest])


def deal(durations: NDArray[np.float64], sms: int, resident: int) -> Deal:
    """The GPU starts clusters in order, each on the first place that is free."""
    places = [(0.0, slot, sm) for slot in range(resident) for sm in range(sms)]
    dealt: list[list[int]] = [[] for _ in range(sms)]
    ends = [0.0] * sms
    for cluster, duration in enumerate(durations.tolist()):
        free, slot, sm = places[0]
        heapq.heapreplace(places, (free + duration, slot, sm))
        dealt[sm].append(cluster)
        ends[sm] = max(ends[sm], free + duration)
    last = max(range(sms), key=lambda sm: (ends[sm], len(dealt[sm])))
    return Deal(dealt[last], ends[last])
