"""Online softmax, in base 2, over the rows of which a thread holds a part."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import cutlass
from cutlass import Boolean, Float32, cute

_LN_2 = math.log(2)
# A row's reference starts finite, so that masked scores give exp2(-inf) = 0 and never -inf minus -inf.
_FLOOR = -3.0e38
# A lazy reference may trail the maximum by this much. Weights then reach 256, which fp16 holds.
_SLACK = 8.0
# The largest weight that speculation lets stand. fp16 ends at 65,504; with bf16, O must not overflow instead.
_CEILING = {"fp16": 2.0**15, "bf16": 2.0**30}

Combine = Callable[[Float32, Float32], Float32]


def _exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def _fold(combine: Combine, values: Sequence[Float32]) -> Float32:
    """Two chains, so that one hides the other's latency."""
    return combine(reduce(combine, values[0::2]), reduce(combine, values[1::2]))


@dataclass(frozen=True)
class Softmax:
    """For each row: the reference that scores are taken against, and this thread's share of the sum of weights.

    `factor` is what the last `absorb` asks of the output so far. `lanes` neighbouring threads share a row.
    """

    reference: cute.Tensor
    total: cute.Tensor
    factor: cute.Tensor
    scale_log2: Float32
    rows: int
    lanes: int
    lazy: bool

    @classmethod
    def create(cls, scale_log2: Float32, rows: int, lanes: int, lazy: bool) -> "Softmax":
        reference, total, factor = (cute.make_rmem_tensor(rows, Float32) for _ in range(3))
        return cls(reference, total, factor, scale_log2, rows, lanes, lazy)

    def _across_lanes(self, combine: Combine, value: Float32) -> Float32:
        for bit in range(self.lanes.bit_length() - 1):
            value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
        return value

    def absorb(self, scores: cute.Tensor, first: bool) -> None:
        """Turns a (row, column) block of scores into weights, in place. `first` starts new rows."""
        columns = range(cute.size(scores, mode=[1]))
        for row in range(self.rows):
            peak = self._across_lanes(cute.arch.fmax, _fold(cute.arch.fmax, [scores[row, c] for c in columns]))
            self._move_reference(row, peak * self.scale_log2, first)
        for row, added in enumerate(self.weigh(scores, scores)):
            self.total[row] = added if first else self.total[row] * self.factor[row] + added

    def weigh(self, scores: cute.Tensor, weights: cute.Tensor) -> list[Float32]:
        """Against the references as they stand. Returns each row's sum."""
        columns = range(cute.size(scores, mode=[1]))
        for column in columns:
            for row in range(self.rows):
                weights[row, column] = _exp2(scores[row, column] * self.scale_log2 - self.reference[row])
        return [_fold(operator.add, [weights[row, c] for c in columns]) for row in range(self.rows)]

    def add(self, sums: Sequence[Float32]) -> None:
        for row, added in enumerate(sums):
            self.total[row] = self.total[row] + added

    def _move_reference(self, row: int, peak: Float32, first: bool) -> None:
        if first:
            self.reference[row] = cute.arch.fmax(peak, _FLOOR)
            return
        old = self.reference[row]
        new = Float32(cutlass.select_(peak > old + _SLACK, peak, old)) if self.lazy else cute.arch.fmax(peak, old)
        self.reference[row] = new
        self.factor[row] = _exp2(old - new)

    def moved(self) -> Boolean:
        """Whether the last `absorb` moved the reference of any row of this warp."""
        return cute.arch.vote_any_sync(reduce(cute.arch.fmin, [self.factor[row] for row in range(self.rows)]) < 1.0)

    def finish(self) -> tuple[list[Float32], list[Float32]]:
        """Each row's normaliser and its log-sum-exp in natural units: 0 and -inf where it saw no key."""
        totals = [self._across_lanes(operator.add, self.total[row]) for row in range(self.rows)]
        inverse = [Float32(cutlass.select_(total == 0.0, Float32(0), cute.arch.rcp_approx(total))) for total in totals]
        lse = [(self.reference[row] + cute.math.log2(t, fastmath=True)) * _LN_2 for row, t in enumerate(totals)]
        return inverse, lse


def overflowed(sums: Sequence[Float32], dtype: str) -> Boolean:
    """Whether any weight of this warp may be too large. No weight is negative, so none is larger than its sum."""
    return ~cute.arch.vote_all_sync(reduce(operator.add, sums) <= _CEILING[dtype])


def scale_rows(values: cute.Tensor, factors: Sequence[Float32] | cute.Tensor) -> None:
    for row in range(cute.size(values, mode=[0])):
        for column in range(cute.size(values, mode=[1])):
            values[row, column] = values[row, column] * factors[row]
