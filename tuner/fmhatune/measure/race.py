"""Times kernels in rounds of shuffled samples. Alone, one kernel reads up to 13% apart as the card heats and cools."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fmhatune.measure.contender import Pace
from fmhatune.measure.ratio import clearly_lost

_REST_SECONDS = 0.03
_REPLAYS_AHEAD = 2  # of the card, in a long turn
_ENERGY_SECONDS, _ENERGY_LIMIT_SECONDS, _QUEUED_SAMPLES = 0.19, 2.0, 6


class Stopwatch:
    """The host's clock and the GPU's stream, as far as a race uses them."""

    def now(self) -> float:
        return time.monotonic()

    def rest(self, seconds: float) -> None:
        """Leaves the GPU idle for so long, once it has finished its work."""
        torch.cuda.synchronize()
        time.sleep(seconds)

    def mark(self) -> Any:
        """Queues an event that records when the GPU gets there."""
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event


class _Sample(NamedTuple):
    """One queued replay of a contender's graph, between two events."""

    contender: int
    start: Any
    end: Any


def _queue(graphs: Sequence[torch.cuda.CUDAGraph], contender: int, stopwatch: Stopwatch) -> _Sample:
    start = stopwatch.mark()
    graphs[contender].replay()
    return _Sample(contender, start, stopwatch.mark())


def race(
    graphs: Sequence[torch.cuda.CUDAGraph], pace: Pace, watch: Callable[[], None], stopwatch: Stopwatch
) -> list[list[float]]:
    """Gives each graph's microseconds in each round. `watch` is called once in each round that counts."""
    chance = random.Random()
    microseconds: list[list[float]] = [[] for _ in graphs]

    def queue_round() -> list[_Sample]:
        samples = []
        for contender in chance.sample(range(len(graphs)), len(graphs)):
            if pace.rested:
                stopwatch.rest(_REST_SECONDS)
            samples.append(_queue(graphs, contender, stopwatch))
        return samples

    def collect(samples: list[_Sample], counts: bool) -> None:
        for sample in samples:
            sample.end.synchronize()
            if counts:
                microseconds[sample.contender].append(sample.start.elapsed_time(sample.end) * 1000)

    # The host stays a round ahead, so the card never waits for it.
    running: tuple[list[_Sample], bool] = [], False
    hot, started = stopwatch.now() + pace.heat_seconds, 0
    while started < pace.rounds or stopwatch.now() < hot + pace.seconds:
        counts = stopwatch.now() >= hot
        before, running = running, (queue_round(), counts)
        started += counts
        if counts:
            watch()
        collect(*before)
        if pace.thrifty and clearly_lost(microseconds[0], microseconds[1]):
            break
    collect(*running)
    return microseconds


def _turn(graph: torch.cuda.CUDAGraph, seconds: float, watch: Callable[[], None], stopwatch: Stopwatch) -> float:
    """Runs a graph alone, and gives its median microseconds in the turn's second half, when the clock has settled."""
    start, marks = stopwatch.now(), [stopwatch.mark()]
    while (elapsed := stopwatch.now() - start) < seconds or len(marks) < 3:
        graph.replay()
        marks.append(stopwatch.mark())
        if elapsed > seconds / 2:
            watch()
        marks[max(len(marks) - 1 - _REPLAYS_AHEAD, 0)].synchronize()
    marks[-1].synchronize()
    kept = pairwise(marks[len(marks) // 2 :])
    return float(statistics.median(before.elapsed_time(after) for before, after in kept) * 1000)


def race_in_long_turns(
    graphs: Sequence[torch.cuda.CUDAGraph], pace: Pace, watches: Sequence[Callable[[], None]], stopwatch: Stopwatch
) -> list[list[float]]:
    """Like `race`, but the power cap gives each graph a clock of its own. Each one's watch is called while it counts.

    In turns of one replay all would share a clock, which flatters the one that draws most power.
    """
    chance = random.Random()
    microseconds: list[list[float]] = [[] for _ in graphs]
    _turn(graphs[0], pace.heat_seconds, lambda: None, stopwatch)
    for _ in range(pace.rounds):
        for each in chance.sample(range(len(graphs)), len(graphs)):
            microseconds[each].append(_turn(graphs[each], pace.turn_seconds, watches[each], stopwatch))
    return microseconds


def joules(graph: torch.cuda.CUDAGraph, read_joules: Callable[[], float], stopwatch: Stopwatch) -> float | None:
    """The card's energy for one replay, with the graph running alone. None if the card does not tell.

    The card's counter moves in jumps up to 100 ms apart, so the power is taken from one jump to a later one.
    """
    deadline, last = stopwatch.now() + _ENERGY_LIMIT_SECONDS, read_joules()
    samples: list[_Sample] = []
    jumps: list[tuple[float, float]] = []
    while len(jumps) < 3 or jumps[-1][0] - jumps[1][0] < _ENERGY_SECONDS:  # The first jump is the last kernel's.
        while len(samples) < _QUEUED_SAMPLES or samples[-_QUEUED_SAMPLES].end.query():
            samples.append(_queue([graph], 0, stopwatch))
        if (reading := read_joules()) != last:
            last = reading
            jumps.append((stopwatch.now(), reading))
        if stopwatch.now() > deadline:
            return None
    samples[-1].end.synchronize()
    watts = (jumps[-1][1] - jumps[1][1]) / (jumps[-1][0] - jumps[1][0])
    later = samples[len(samples) // 3 :]
    return float(watts * later[0].start.elapsed_time(later[-1].end) / 1000 / len(later))
