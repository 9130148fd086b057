"""Times kernels in shuffled turns. Timed alone, one kernel reads up to 13% apart as the card heats and cools."""

import math
import random
import time
from collections.abc import Callable, Sequence

import torch

from fmhatune.measure.contender import Pace
from fmhatune.runtime.call import Call, Kernel
from fmhatune_kernels.problem import Problem

_TURN_SECONDS = 4e-3
_REST_SECONDS = 0.03
_MAX_CALLS = 1024
_L2_MULTIPLE = 3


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
    chance, rounds = random.Random(), list[list[Turn]]()

    def go_on(seconds: float, at_least: int, between: Callable[[], None]) -> None:
        until, enough = time.monotonic() + seconds, len(rounds) + at_least
        while time.monotonic() < until or len(rounds) < enough:
            rounds.append(_take_turns(graphs, chance, pace.rested))
            between()
            if len(rounds) > 2:  # The host stays two rounds ahead, so the card never waits for it.
                rounds[-3][-1][2].synchronize()

    go_on(pace.heat_seconds, 0, lambda: None)
    heating = len(rounds)
    go_on(pace.seconds, pace.rounds, watch)
    torch.cuda.synchronize()
    samples: list[list[float]] = [[] for _ in graphs]
    for turns in rounds[heating:]:
        for index, start, end in turns:
            samples[index].append(start.elapsed_time(end) * 1000)
    return samples
