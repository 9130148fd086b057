"""Times kernels in shuffled turns. Timed alone, one kernel reads up to 13% apart as the card heats and cools."""

import math
import random
import time
from collections.abc import Callable, Sequence

import torch

from fmhatune.measure.contender import Pace
from fmhatune.measure.ratio import clearly_lost
from fmhatune.runtime.call import Call, Kernel
from fmhatune_kernels.problem import Problem

_TURN_SECONDS = 4e-3
_REST_SECONDS = 0.03
_MAX_CALLS = 1024
_L2_MULTIPLE = 3
_ENERGY_SECONDS, _ENERGY_LIMIT_SECONDS, _QUEUED_TURNS = 0.19, 2.0, 6


def rotation(problem: Problem, l2_bytes: int) -> tuple[int, int]:
    """How many sets of tensors a turn goes through so that each has left the L2 when it is next used, and its calls."""
    sets = min(math.ceil(_L2_MULTIPLE * l2_bytes / problem.tensor_bytes), _MAX_CALLS)
    rough_seconds = max(problem.flops / 600e12, problem.tensor_bytes / 3e12) + 4e-6
    return sets, sets * max(round(_TURN_SECONDS / rough_seconds / sets), 1)


class Track:
    """The calls that make up a turn. Every contender runs the same ones, on random inputs: zeros draw less power."""

    def __init__(self, problem: Problem, first: Call) -> None:
        sets, calls = rotation(problem, torch.cuda.get_device_properties(first.q.device).L2_cache_size)
        q, k, v, o, lse = (tensor.new_empty((sets - 1, *tensor.shape)).normal_() for tensor in first[:5])
        tensors = [first, *(first._replace(q=q[i], k=k[i], v=v[i], o=o[i], lse=lse[i]) for i in range(sets - 1))]
        self.sets, self.calls = sets, tensors * (calls // sets)

    def record(self, kernel: Kernel) -> torch.cuda.CUDAGraph:
        def turn() -> None:
            outputs: list[torch.Tensor | None] = [None] * self.sets  # A peer's own outputs rotate too.
            for number, call in enumerate(self.calls):
                outputs[number % self.sets] = None
                outputs[number % self.sets] = kernel(call)

        return record(lambda: kernel(self.calls[0]), turn)


def record(warm_up: Callable[[], object], turn: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would collect garbage and empty the allocator each time, which takes longer than a trial."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        warm_up()
        stream.synchronize()
        graph.capture_begin()
        turn()
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    return graph


Turn = tuple[int, torch.cuda.Event, torch.cuda.Event]


def _take_turns(graphs: Sequence[torch.cuda.CUDAGraph], chance: random.Random, rested: bool) -> list[Turn]:
    turns = []
    for index in chance.sample(range(len(graphs)), len(graphs)):
        if rested:
            torch.cuda.synchronize()
            time.sleep(_REST_SECONDS)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        graphs[index].replay()
        end.record()
        turns.append((index, start, end))
    return turns


def race(graphs: Sequence[torch.cuda.CUDAGraph], pace: Pace, watch: Callable[[], None]) -> list[list[float]]:
    """Each graph's microseconds in each round. `watch` is called now and then while the rounds that count run."""
    chance = random.Random()
    samples: list[list[float]] = [[] for _ in graphs]

    def collect(turns: list[Turn], counts: bool) -> None:
        for index, start, end in turns:
            end.synchronize()
            if counts:
                samples[index].append(start.elapsed_time(end) * 1000)

    # The host stays a round ahead, so the card never waits for it.
    running: tuple[list[Turn], bool] = [], False
    hot, started = time.monotonic() + pace.heat_seconds, 0
    while started < pace.rounds or time.monotonic() < hot + pace.seconds:
        counts = time.monotonic() >= hot
        before, running = running, (_take_turns(graphs, chance, pace.rested), counts)
        started += counts
        if counts:
            watch()
        collect(*before)
        if pace.thrifty and clearly_lost(samples[0], samples[1]):
            break
    collect(*running)
    return samples


def joules(graph: torch.cuda.CUDAGraph, read_joules: Callable[[], float]) -> float | None:
    """The card's energy for one replay, with the graph running alone.

    The card's counter moves in jumps up to 100 ms apart, so the power is taken from one jump to a later one.
    """
    chance, deadline, last = random.Random(), time.monotonic() + _ENERGY_LIMIT_SECONDS, read_joules()
    turns: list[Turn] = []
    jumps: list[tuple[float, float]] = []
    while len(jumps) < 3 or jumps[-1][0] - jumps[1][0] < _ENERGY_SECONDS:  # The first jump is the last kernel's.
        while len(turns) < _QUEUED_TURNS or turns[-_QUEUED_TURNS][2].query():  # type: ignore[no-untyped-call]
            turns += _take_turns([graph], chance, rested=False)
        if (now := read_joules()) != last:
            jumps.append((time.monotonic(), last := now))
        if time.monotonic() > deadline:
            return None
    torch.cuda.synchronize()
    watts = (jumps[-1][1] - jumps[1][1]) / (jumps[-1][0] - jumps[1][0])
    later = turns[len(turns) // 3 :]
    return float(watts * later[0][1].elapsed_time(later[-1][2]) / 1000 / len(later))
