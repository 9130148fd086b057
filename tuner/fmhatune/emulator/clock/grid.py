"""How a whole grid's work falls on the SMs.

One warp of each cluster, the probe, is run with nothing but its branches. How often it enters each basic block tells
how much work the cluster has, at a tiny part of the cost of emulating it.
"""

import heapq
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fmhatune.emulator import trace
from fmhatune.emulator.clock.cubin import RESERVED_SHARED_BYTES
from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.clock.sass import Sass
from fmhatune.emulator.launch import Launch
from fmhatune.errors import UsageError

_MOST_SURVEYED = 4096
_SURVEY_STEPS = 8_000_000
_PILOT_CLUSTERS, _PILOT_STEPS = 4, 300_000
_COUNTER_TYPES = (torch.int32, torch.uint32, torch.int64, torch.uint64)
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SM_REGISTERS, _SM_WARPS, _SM_CTAS = 65536, 64, 32
_SM_SHARED_BYTES = 228 * 1024


class Survey(NamedTuple):
    """`visits` has a row for each cluster that was run, and `rows` says which stands for each cluster of the grid."""

    probe: int
    visits: NDArray[np.uint32]
    rows: NDArray[np.intp]
    edit: trace.Edit  # The program that was run, and whether the probe ran it `alone`.
    alone: bool


class Deal(NamedTuple):
    """The clusters of the SM that ends last, in the order in which they start there, and when it ends."""

    clusters: list[int]
    end: float


def warps_per_cta(launch: Launch) -> int:
    return -(-math.prod(launch.block) // 32)


def room_taken(launch: Launch, sass: Sass) -> NDArray[np.float64]:
    """The shares of an SM's registers, shared memory, warps and places for CTAs that one CTA takes."""
    warps = warps_per_cta(launch)
    warps_by_registers = _SM_REGISTERS // 4 // (-(-sass.registers // 8) * 8 * 32) * 4
    if warps > warps_by_registers:
        raise UsageError(f"an SM has no room for {warps} warps of {sass.registers} registers a thread")
    shared = launch.smem + sass.static_shared_bytes + RESERVED_SHARED_BYTES
    return np.array([warps / warps_by_registers, shared / _SM_SHARED_BYTES, warps / _SM_WARPS, 1 / _SM_CTAS])


def resident_ctas(launch: Launch, sass: Sass) -> int:
    """How many CTAs an SM has room for."""
    return max(int(round(1 / room_taken(launch, sass).max(), 9)), 1)


@contextmanager
def restoring_counters(launch: Launch, flow: Flow) -> Iterator[None]:
    """Puts integer buffers back afterwards, so that a cluster which is run again does not arrive twice."""
    integers = [buffer.tensor for buffer in launch.buffers if buffer.tensor.dtype in _COUNTER_TYPES]
    saved = [(tensor, tensor.clone()) for tensor in integers if flow.counts_arrivals]
    yield
    for tensor, before in saved:
        if not tensor.equal(before):
            tensor.copy_(before)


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
    with restoring_counters(launch, flow):
        probe, seen = _pilot(launch, flow, order.tolist())
    edit, alone = flow.for_survey(seen)
    with restoring_counters(launch, flow):
        visits = trace.count_visits(launch, edit, order.tolist(), probe, alone, _SURVEY_STEPS)
    ranks = np.argsort(order[: len(visits)])
    surveyed = order[ranks]
    nearest = np.searchsorted((surveyed[1:] + surveyed[:-1]) / 2, np.arange(count))
    return Survey(probe, visits, ranks[nearest], edit, alone)


def run_branches(launch: Launch, survey: Survey, clusters: list[int]) -> None:
    """Runs these clusters as the survey did, for what they do to counters."""
    trace.count_visits(launch, survey.edit, clusters, survey.probe, survey.alone, _SURVEY_STEPS)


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
