"""Measures how fast the card reads its memory, which is the ceiling of a memory-bound kernel."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from fmhatune.measure.contender import Pace
from fmhatune.measure.race import Stopwatch, race
from fmhatune.measure.rotation import record

_BYTES = 2 * 2**30  # over 15 times the largest L2
_ROW = 2**14
_READS = 3  # in a sample


def streaming_reads(matrix: torch.Tensor) -> list[Callable[[], object]]:
    """Ways to read every element once and write almost nothing. Which is fastest depends on the card and on torch."""
    return [matrix.sum, partial(matrix.sum, dim=1), partial(torch.mv, matrix, matrix[0])]


def read_gb_per_s(pace: Pace) -> float:
    """The rate of the fastest of those reads, on random values."""
    matrix = torch.randn(_BYTES // torch.float32.itemsize // _ROW, _ROW, device="cuda")

    def sample(read: Callable[[], object]) -> None:
        for _ in range(_READS):
            read()

    graphs = [record(read, partial(sample, read)) for read in streaming_reads(matrix)]
    microseconds = min(map(statistics.median, race(graphs, pace, lambda: None, Stopwatch())))
    return _READS * _BYTES / microseconds / 1e3
