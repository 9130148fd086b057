"""The online softmax on a WGMMA accumulator, where a thread holds parts of several rows and four lanes share a row."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from cutlass import Boolean, Float32, Int32, cute, select_

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.softmax import (
    INITIAL_ROW_MAX,
    LARGEST_P,
    exp2,
    finalize_with_sink,
    is_huge,
    log_sum_exp,
    next_row_max,
    output_scale,
    rounded_product,
)
from fmhatune_kernels.sm90.fragments import LANES_PER_ROW

Combine = Callable[[Float32, Float32], Float32]
# A speculative step holds the sum of its P to this, so in fp16 it needs no margin.
_LARGEST_SUM = {**LARGEST_P, "fp16": 65504.0}


def _reduce_in_thread(combine: Combine, values: Sequence[Float32]) -> Float32:
    """Reduces a thread's values in two chains, so that one hides the other's latency."""
    return combine(reduce(combine, values[0::2]), reduce(combine, values[1::2]))


def _reduce_across_lanes(combine: Combine, value: Float32) -> Float32:
    for bit in range(LANES_PER_ROW.bit_length() - 1):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
    return value


def fp16_headroom(keys: Int32) -> Float32:
    """By how much `row_max` may exceed the logarithm of a row's sum, so that fewer speculative steps overflow fp16.

    A P too small for fp16 is off by 2^-25 at most. Together, those of all the `keys` must stay within one rounding of
    the sum, which is 2^-11 of it. That leaves 14 bits, less those of the number of keys, which count as at least 8.
    """
    return Float32(14 - (8 + sum(Int32(keys > 2**bit) for bit in range(8, 31))))


@dataclass(frozen=True)
class Softmax:
    """The softmax state of a thread's `rows` rows.

    `row_sum` covers only this thread's columns, until `finalize` adds up the lanes. `acc_scale` is the factor that the
    last `update` asks of the O accumulated before it. `sum_limit` is the most that a speculative step's P may add up
    to in this thread. It is negative while the warp has huge scores, which only `update` gets right.
    """

    row_max: cute.Tensor
    row_sum: cute.Tensor
    acc_scale: cute.Tensor
    sum_limit: cute.Tensor
    scale_log2: Float32
    rows: int
    lazy: bool
    dtype: str
    headroom: Float32 | None

    @classmethod
    def create(cls, scale_log2: Float32, rows: int, lazy: bool, dtype: str, headroom: Float32 | None) -> "Softmax":
        row_max, row_sum, acc_scale, sum_limit = (cute.make_rmem_tensor(n, Float32) for n in (rows, rows, rows, 1))
        return cls(row_max, row_sum, acc_scale, sum_limit, scale_log2, rows, lazy, dtype, headroom)

    def update(self, scores: cute.Tensor, first: bool) -> None:
        """Turns a KV tile's (row, column) scores into P, in place, and updates the state. `first` starts new rows."""
        columns = range(cute.size(scores, mode=[1]))
        for row in range(self.rows):
            own_max = _reduce_in_thread(cute.arch.fmax, [scores[row, column] for column in columns])
            wanted = self._with_headroom(row, rounded_product(own_max, self.scale_log2), first)
            self._update_row_max(row, _reduce_across_lanes(cute.arch.fmax, wanted), first)
        for row, tile_sum in enumerate(self._with_huge_scores_scaled(scores).exponentiate(scores, scores)):
            self.row_sum[row] = tile_sum if first else self.row_sum[row] * self.acc_scale[row] + tile_sum

    def _with_headroom(self, row: int, own_max: Float32, first: bool) -> Float32:
        """The highest `row_max` that loses no accuracy. Speculative steps have left their maxima only in the sum."""
        if self.headroom is None:
            return own_max
        wanted = own_max + cute.arch.fmax(self.headroom, 0.0)
        if first:
            return wanted
        from_sum = self.row_max[row] + cute.math.log2(self.row_sum[row], fastmath=True) + self.headroom
        return Float32(select_(is_huge(self.row_max[row]), wanted, cute.arch.fmax(wanted, from_sum)))

    def _has_huge_scores(self) -> Boolean:
        row_maxes = [self.row_max[row] for row in range(self.rows)]
        huge = [is_huge(row_max) & (row_max != INITIAL_ROW_MAX) for row_max in row_maxes]
        return cute.arch.vote_any_sync(reduce(operator.or_, huge))

    def _with_huge_scores_scaled(self, scores: cute.Tensor) -> "Softmax":
        """A warp with huge scores scales them here, and not by an FMA. Returns the softmax that does what is left."""
        huge = self._has_huge_scores()

        def scale_first() -> None:
            for index in range(cute.size(scores)):
                scores[index] = rounded_product(scores[index], self.scale_log2)

        when(huge, scale_first)
        self.sum_limit[0] = Float32(select_(huge, Float32(-1), Float32(_LARGEST_SUM[self.dtype])))
        return replace(self, scale_log2=Float32(select_(huge, Float32(1), self.scale_log2)))

    def _update_row_max(self, row: int, tile_max: Float32, first: bool) -> None:
        if first:
            self.row_max[row] = cute.arch.fmax(tile_max, INITIAL_ROW_MAX)
            return
        old = self.row_max[row]
        new = next_row_max(old, tile_max, self.lazy)
        self.row_max[row] = new
        self.acc_scale[row] = exp2(old - new)

    def exponentiate(self, scores: cute.Tensor, p: cute.Tensor) -> list[Float32]:
        """Fills `p` from the scores, with `row_max` as it stands. Returns each row's sum, and changes no state."""
        columns = range(cute.size(scores, mode=[1]))
        for column in columns:
            for row in range(self.rows):
                p[row, column] = exp2(scores[row, column] * self.scale_log2 - self.row_max[row])
        return [_reduce_in_thread(operator.add, [p[row, column] for column in columns]) for row in range(self.rows)]

    def add_to_row_sum(self, tile_sums: Sequence[Float32]) -> None:
        for row, tile_sum in enumerate(tile_sums):
            self.row_sum[row] = self.row_sum[row] + tile_sum

    def needs_rescale(self) -> Boolean:
        """Whether the last `update` raised `row_max` in any row of this warp."""
        smallest = reduce(cute.arch.fmin, [self.acc_scale[row] for row in range(self.rows)])
        return cute.arch.vote_any_sync(smallest < 1.0)

    def speculation_failed(self, tile_sums: Sequence[Float32]) -> Boolean:
        """Whether any of this warp's P may be too large. None is negative, so none is larger than their sum."""
        return ~cute.arch.vote_all_sync(reduce(operator.add, tile_sums) <= self.sum_limit[0])

    def whole_row_sums(self) -> list[Float32]:
        return [_reduce_across_lanes(operator.add, self.row_sum[row]) for row in range(self.rows)]

    def finalize(self, sink: Float32 | None) -> tuple[list[Float32], list[Float32]]:
        """The factors that normalize the finished rows of O, and the rows' LSE."""
        row_sums = self.whole_row_sums()
        if sink is not None:
            results = [finalize_with_sink(self.row_max[row], row_sum, sink) for row, row_sum in enumerate(row_sums)]
            return [scale for scale, _ in results], [lse for _, lse in results]
        scales = [output_scale(row_sum) for row_sum in row_sums]
        lse = [log_sum_exp(self.row_max[row], row_sum) for row, row_sum in enumerate(row_sums)]
        return scales, lse


def scale_rows(values: cute.Tensor, factors: Sequence[Float32] | cute.Tensor) -> None:
    for row in range(cute.size(values, mode=[0])):
        for column in range(cute.size(values, mode=[1])):
            values[row, column] = values[row, column] * factors[row]
