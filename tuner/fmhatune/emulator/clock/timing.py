"""Times a whole launch: simulates the SM that will end last, and carries its pace over to what was not simulated."""

import math
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator.clock import grid
from fmhatune.emulator.clock.cubin import assemble, entry_of, target_of
from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.clock.landmarks import Event, event_of
from fmhatune.emulator.clock.machines import Machine, machine_for
from fmhatune.emulator.clock.matching import Route
from fmhatune.emulator.clock.sample import Sample, Setting, take_sample
from fmhatune.emulator.clock.sass import read_sass
from fmhatune.emulator.clock.simulator import Unit
from fmhatune.emulator.launch import Launch
from fmhatune.emulator.trace import instructions
from fmhatune.errors import UsageError

_START_INSTRUCTIONS = 1000  # What starting a CTA is taken to be worth, until the simulation tells.


@dataclass(frozen=True, eq=False)
class Timing:
    """A launch on the model. `cycles` runs from its start to that of a launch which follows it.

    A step is one round of the loop in which the busiest warp, the `probe`, does most of its work. `busy` has the share
    of the simulated time for which each unit worked.
    """

    cycles: int
    cycles_per_step: float
    busy: dict[str, float]
    setting: Setting
    sample: Sample
    probe: int
    steps: list[tuple[int, int, int]]  # The simulated ones: the warp, and when each starts and ends.

    @property
    def microseconds(self) -> float:
        return self.cycles / self.setting.machine.mhz


def _probes(sample: Sample, probe: int) -> range:
    return range(probe, len(sample.routes), sample.warps_per_cluster)


def _horizon(sample: Sample, probe: int, resident: int) -> float:
    """When a place on the SM first stands empty only because the sample ends."""
    ends = [int(sample.simulation.route_ends[warp].max(initial=0)) for warp in _probes(sample, probe)]
    if sample.whole or resident == 1:
        return math.inf
    return min([*sorted(ends)[-resident:], *(end for end, cut in zip(ends, sample.cut_short, strict=True) if cut)])


def _block_costs(setting: Setting, sample: Sample, probe: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean cycles that the probe spends on a visit to each basic block, waits included, and the visits seen.

    The first block bears the time from the probe's end to the next cluster's start.
    """
    simulation, sizes = sample.simulation, np.array(setting.flow.sizes)
    horizon = _horizon(sample, probe, setting.resident)
    runs: Counter[Route] = Counter()
    cycles: Counter[Route] = Counter()
    tails = []
    for cluster, warp in enumerate(_probes(sample, probe)):
        last = int(simulation.cluster_starts[cluster])
        for route, end in zip(sample.routes[warp], simulation.route_ends[warp].tolist(), strict=True):
            if 0 <= end <= horizon:
                runs[route] += 1
                cycles[route] += end - last
                last = end
        if not sample.cut_short[cluster] and 0 <= simulation.cluster_ends[cluster] <= horizon:
            tails.append(simulation.cluster_ends[cluster] - last)
    spent, visits = np.zeros((2, len(sizes)))
    for route, count in runs.items():
        blocks = list(route.stretch.blocks)
        np.add.at(spent, blocks, cycles[route] * sizes[blocks] / max(sizes[blocks].sum(), 1))
        np.add.at(visits, blocks, count)
    costs = np.where(visits > 0, spent / np.maximum(visits, 1), sizes * spent.sum() / (visits @ sizes))
    costs[0] += setting.machine.cta_turnover + (statistics.fmean(tails) if tails else 0)
    return costs, visits


def _steps(sample: Sample, probe: int, block: int) -> tuple[list[tuple[int, int, int]], float]:
    """The rounds of the loop that has this block, where it goes round in its usual way, and their mean cycles.

    Rounds are told apart at waits. A loop with none, like a kernel with no loop, shares out the probe's whole time.
    """
    rounds: dict[int, list[tuple[int, int, int]]] = {}
    for warp in _probes(sample, probe):
        routes, ends = sample.routes[warp], sample.simulation.route_ends[warp].tolist()
        with_block = {route for route in set(routes) if route.stretch.blocks.count(block) == 1 and route.stretch.events}
        numbers = [number for number, route in enumerate(routes) if route in with_block and ends[number] >= 0]
        for before, number in pairwise(numbers):
            rounds.setdefault(number - before, []).append((warp, ends[before], ends[number]))
    if not rounds:
        end = int(sample.simulation.route_ends[probe].max())
        return [(probe, 0, end)], end / max(sum(route.stretch.blocks.count(block) for route in sample.routes[probe]), 1)
    usual = max(rounds.values(), key=len)
    return usual, statistics.fmean(end - start for _, start, end in usual)


def _left_in_l2(before: Timing | None) -> frozenset[int]:
    """The buffers that a launch wrote, if they fit in the half of L2 that is near an SM."""
    if (
        before is None
        or sum(each.tensor.nbytes for each in before.sample.written) > before.setting.machine.l2_capacity / 2
    ):
        return frozenset()
    return frozenset(buffer.address for buffer in before.sample.written)


def _head_start(before: Timing | None, setting: Setting, sample: Sample, probe: int) -> int:
    """The cycles of a programmatic launch that pass while the launch before still runs: those up to its wait."""
    if before is None or not (setting.launch.programmatic and before.setting.flow.lets_next_start):
        return 0
    earlier = before.setting
    ctas = min(earlier.resident, math.ceil(math.prod(earlier.launch.grid) / earlier.machine.sms))
    taken = ctas * grid.room_taken(earlier.launch, earlier.sass) + grid.room_taken(setting.launch, setting.sass)
    if taken.max() > 1:
        return 0
    for route, end in zip(sample.routes[probe], sample.simulation.route_ends[probe].tolist(), strict=True):
        if any(event_of(setting.flow.code[event].opcode) is Event.AWAIT_LAUNCHES for event in route.stretch.events):
            return min(max(int(end), 0), before.cycles - earlier.machine.launch)
    return 0


def time_launch(
    launch: Launch, cubin: bytes | None = None, machine: Machine | None = None, after: Timing | None = None
) -> Timing:
    """Runs some of the launch's clusters, which may change its buffers. Without a `cubin`, ptxas makes one.

    `after` is the timing of the launch before it in the same call.
    """
    machine = machine or machine_for(target_of(launch.ptx))
    with ThreadPoolExecutor(1) as meanwhile:  # NVIDIA's tools take about as long as all the rest.
        reading = meanwhile.submit(lambda: read_sass(cubin or assemble(launch.ptx), entry_of(launch.ptx)))
        flow = Flow(instructions(launch))
        if flow.draws_tickets:
            raise UsageError("the timing model cannot time a kernel whose CTAs take their work from an atomic counter")
        survey = grid.survey(launch, flow)
        sass = reading.result()
    resident = grid.resident_ctas(launch, sass)
    ctas = math.prod(launch.cluster)
    places = machine.sms // ctas

    work = (survey.visits @ np.array(flow.sizes, float))[survey.rows]
    chosen = grid.deal(work + _START_INSTRUCTIONS, places, resident).clusters
    active = min(len(work), places) * ctas
    sharing_dram = min(work.sum() / work[chosen].sum() * ctas, active)
    setting = Setting(launch, machine, flow, sass, resident, active, sharing_dram, _left_in_l2(after))
    with grid.restoring_counters(launch, flow):
        if flow.counts_arrivals:  # The SM that ends last is the last to arrive.
            grid.run_branches(launch, survey, np.setdiff1d(np.arange(len(work)), chosen).tolist())
        sample = take_sample(setting, chosen, survey.probe, work.sum())
    simulation = sample.simulation
    simulated = int(max(simulation.cluster_ends.max(), *(ends.max(initial=0) for ends in simulation.route_ends)))

    costs, visits = _block_costs(setting, sample, survey.probe)
    once = (visits <= 1) * flow.takes_over_clusters
    durations = (survey.visits @ (costs * ~once))[survey.rows]
    lead = (survey.visits[0] > 0) @ (costs * once) - machine.cta_turnover
    cycles = lead + grid.deal(durations, places, resident).end
    if sample.whole:
        cycles *= simulated / (lead + grid.deal(durations[chosen], 1, resident).end)

    cycles -= min(_head_start(after, setting, sample, survey.probe), cycles)

    steps, cycles_per_step = _steps(sample, survey.probe, int(np.argmax(visits * flow.sizes)))
    busy = {unit.name.lower(): min(float(simulation.busy[unit]) / simulated, 1.0) for unit in Unit}
    return Timing(round(cycles + machine.launch), cycles_per_step, busy, setting, sample, survey.probe, steps)
