"""Simulates the clusters that one SM is dealt, cycle by cycle, or as many of them as a budget allows."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator import trace
from fmhatune.emulator.clock.costs import Coster, Traffic
from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.clock.grid import warps_per_cta
from fmhatune.emulator.clock.machines import Machine
from fmhatune.emulator.clock.matching import Matcher, Route
from fmhatune.emulator.clock.sass import Sass
from fmhatune.emulator.clock.simulator import Constants, Script, Simulation, simulate
from fmhatune.emulator.clock.stretches import Cutter, History
from fmhatune.emulator.launch import Buffer, Launch
from fmhatune.errors import UsageError

_TRACE_STEPS = 4_000_000  # Of the emulator: about a third of a second.
_L1_AND_SHARED_BYTES = 256 * 1024


@dataclass(frozen=True, eq=False)
class Sample:
    """`routes` has those of each warp of each cluster, in one list. `whole` is whether nothing was left out."""

    routes: list[list[Route]]
    cut_short: list[bool]  # For each cluster.
    whole: bool
    simulation: Simulation
    written: list[Buffer]

    @property
    def warps_per_cluster(self) -> int:
        return len(self.routes) // len(self.cut_short)


@dataclass(frozen=True)
class Setting:
    """A launch on a machine: how many clusters an SM holds at once, and how many SMs are at work.

    `sharing_dram` is how many are at work on average until the last one ends. One that ends early leaves its share of
    DRAM's bandwidth to the others. `in_l2` has the addresses of the buffers that the launch before has left there.
    """

    launch: Launch
    machine: Machine
    flow: Flow
    sass: Sass
    resident: int
    active_sms: int
    sharing_dram: float
    in_l2: frozenset[int]

    @property
    def warps_per_cta(self) -> int:
        return warps_per_cta(self.launch)


def _traffic(setting: Setting, totals: NDArray[np.void], scale: float) -> Traffic:
    """A buffer's bytes come from DRAM once, and then from L2. `scale` is the launch's work over the trace's.

    SMs that want the same bytes at the same time all wait for DRAM.
    """
    launch, machine = setting.launch, setting.machine
    sizes = np.array([0, *(buffer.tensor.numel() * buffer.tensor.element_size() for buffer in launch.buffers)])
    asked = np.maximum(np.bincount(totals["buffer"], totals["global_bytes"], len(sizes)), 1)
    touching = [totals[totals["buffer"] == buffer] for buffer in range(len(sizes))]
    reach = np.array([each["highest"].max() - each["lowest"].min() if len(each) else 0 for each in touching])
    dram_share = np.minimum(np.minimum(sizes / scale, reach) / asked, 1)
    dram_share *= [True, *(buffer.address not in setting.in_l2 for buffer in launch.buffers)]
    waits = np.minimum(dram_share * setting.active_sms, 1)
    latency = machine.l2_latency + waits * (machine.dram_latency - machine.l2_latency)
    stacks = setting.sass.stack_bytes * math.prod(launch.block) * setting.resident
    room = _L1_AND_SHARED_BYTES - launch.smem * setting.resident
    l1_share = (reach <= room) * np.maximum(1 - reach / asked, 0)
    return Traffic(dram_share, l1_share, latency, max(1 - room / stacks, 0) if stacks else 0)


def _constants(setting: Setting) -> Constants:
    machine, sms = setting.machine, setting.active_sms
    return Constants(
        operand_release=machine.operand_release,
        special_queue=machine.special_queue,
        load_store_queue=machine.load_store_queue,
        least_shared_share=machine.least_shared_share,
        mma_issue_share=machine.mma_issue_share,
        special_beside_mma=machine.special_beside_mma,
        remote_signal=machine.remote_signal,
        wake_up=machine.wake_up,
        cached_instructions=machine.cached_instructions,
        instruction_line=machine.instruction_line,
        line_fetch=machine.line_fetch,
        load_bytes=machine.load_bytes,
        store_bytes=machine.store_bytes,
        l2_load_bytes=machine.l2_load_bytes / sms,
        l2_store_bytes=machine.l2_store_bytes / sms,
        dram_bytes=machine.dram_bytes_per_second / (machine.mhz * 1e6) / setting.sharing_dram,
        first_copy=machine.first_copy,
        store_backlog=machine.store_backlog,
        cta_turnover=machine.cta_turnover,
    )


def take_sample(setting: Setting, clusters: list[int], probe: int, all_work: float) -> Sample:
    """`all_work` is the instructions that the `probe` warps of all the grid's clusters run."""
    launch, flow = setting.launch, setting.flow
    together = min(setting.resident, len(clusters))
    traced = trace.record(launch, flow.for_trace, clusters, _TRACE_STEPS // together, _TRACE_STEPS * 9 // 10)
    cutter, matcher = Cutter(flow), Matcher(flow, setting.sass.ops)
    histories: list[list[History]] = [list(map(cutter.history, cluster)) for cluster in traced.clusters]
    paths = {id(history.stretches): history.stretches for cluster in histories for history in cluster}
    matched = {key: matcher.match(stretches) for key, stretches in paths.items()}
    numbers = {route: number for number, route in enumerate({route: 0 for each in matched.values() for route in each})}
    numbered = {key: np.array([numbers[route] for route in routes], np.uint32) for key, routes in matched.items()}
    scripts = [[Script(numbered[id(history.stretches)], history.signals) for history in each] for each in histories]

    stretches = Counter(stretch for cluster in histories for stretch in cluster[probe].stretches)
    work = sum(count * flow.sizes[block] for stretch, count in stretches.items() for block in stretch.blocks)
    coster = Coster(
        setting.machine, flow, setting.sass.ops, traced.totals, _traffic(setting, traced.totals, all_work / work)
    )
    steps = [coster.steps(route) for route in numbers]
    simulation = simulate(
        _constants(setting), steps, len(setting.sass.ops), scripts, math.prod(launch.cluster), together
    )

    cut_short = [cluster[0].cut_short for cluster in histories]
    if not any(cut_short) and (simulation.cluster_ends < 0).any():
        raise UsageError("the timing model cannot follow this kernel: its SASS waits in another order than its PTX")
    routes = [matched[id(history.stretches)] for cluster in histories for history in cluster]
    whole = not any(cut_short) and (len(histories) == len(clusters) or flow.takes_over_clusters)
    written = [launch.buffers[number - 1] for number in set(traced.totals["buffer"][flow.stores]) if number]
    return Sample(routes, cut_short, whole, simulation, written)
