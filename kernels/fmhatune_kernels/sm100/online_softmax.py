"""The online softmax for a thread that has a row to itself."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute
from cutlass.cute.arch import fmax

from fmhatune_kernels.device.softmax import (
    INITIAL_ROW_MAX,
    LARGEST_P,
    exp2,
    finalize_with_sink,
    log_sum_exp,
    next_row_max,
    output_scale,
)
from fmhatune_kernels.sm100.exponentials import Chunk, Exponentials, is_large
from fmhatune_kernels.sm100.plan import CHUNK, Plan


def _bits_below(column: Int32) -> Uint32:
    above = cutlass.min(cutlass.max(CHUNK - column, 0), CHUNK)
    return Uint32(cutlass.select_(above == CHUNK, Uint32(0), Uint32(0xFFFFFFFF) >> Uint32(above)))


def masked(scores: Chunk, begin: Int32 | None, end: Int32) -> Chunk:
    """The scores, with -inf before column `begin` and from column `end` on.

    The mask is a word of bits, because ptxas turns its tests into a few moves to predicates, not a compare a column.
    """
    bits = _bits_below(end) if begin is None else _bits_below(end) & ~_bits_below(begin)
    return [
        Float32(cutlass.select_((bits & Uint32(1 << column)) != 0, score, Float32(-math.inf)))
        for column, score in enumerate(scores)
    ]


def maximum(chunks: Iterable[Chunk], *others: Float32) -> Float32:
    """The largest of the chunks' scores and the `others`, by four chains of Blackwell's three-way maximum."""
    values = [*others, *(score for chunk in chunks for score in chunk)]
    while len(values) > 2:
        chains = min(4, len(values) // 3)
        values = [fmax(*values[chain : 3 * chains : chains]) for chain in range(chains)] + values[3 * chains :]
    return fmax(*values) if len(values) == 2 else values[0]


@dataclass(frozen=True)
class RowSoftmax:
    """The softmax state of one row."""

    plan: Plan
    scale_log2: Float32
    row_max: cute.Tensor
    row_sum: cute.Tensor

    @classmethod
    def create(cls, plan: Plan, scale_log2: Float32) -> "RowSoftmax":
        row_max, row_sum = (cute.make_rmem_tensor(1, Float32) for _ in range(2))
        row_max.fill(INITIAL_ROW_MAX)
        row_sum.fill(0.0)
        return cls(plan, scale_log2, row_max, row_sum)

    def update_row_max(self, largest_score: Float32) -> Float32:
        """Takes in a KV tile's largest score. Returns `acc_scale`, the factor that O needs: 1 if it is still empty."""
        old = self.row_max[0]
        new = next_row_max(old, largest_score * self.scale_log2, self.plan.lazy)
        acc_scale = Float32(cutlass.select_(old == INITIAL_ROW_MAX, Float32(1), exp2(old - new)))
        self.row_max[0] = new
        self.row_sum[0] = self.row_sum[0] * acc_scale
        return acc_scale

    def guess_row_max(self, scores: Chunk) -> None:
        """Gives a row that has yet to see a key the largest of a few of its scores."""
        guess = fmax(maximum([scores]) * self.scale_log2, INITIAL_ROW_MAX)
        self.row_max[0] = Float32(cutlass.select_(self.row_max[0] == INITIAL_ROW_MAX, guess, self.row_max[0]))

    def exponentials(self) -> Exponentials:
        return Exponentials(self.plan, self.scale_log2, self.row_max[0])

    def _is_large(self) -> Boolean:
        return is_large(self.row_max[0]) & (self.row_max[0] != INITIAL_ROW_MAX)

    def has_large_max(self) -> Boolean:
        """Whether `row_max` is large in any row of this warp that has seen a key."""
        return cute.arch.vote_any_sync(self._is_large())

    def speculation_failed(self, total: Float32, pending: Sequence[Chunk]) -> Boolean:
        """Whether `row_max` is unfit for any row of this warp.

        No P is negative, so none is larger than their `total`. The `pending` scores are judged by their maximum.
        """
        largest_p = LARGEST_P[self.plan.spec.dtype]
        fit = (total <= largest_p) & ~self._is_large()
        if pending:
            fit &= maximum(pending) * self.scale_log2 - self.row_max[0] <= math.log2(largest_p)
        return ~cute.arch.vote_all_sync(fit)

    def add_to_row_sum(self, total: Float32) -> None:
        self.row_sum[0] = self.row_sum[0] + total

    def finalize(self, sink: Float32 | None) -> tuple[Float32, Float32]:
        """The factor that normalizes the finished row of O, and the row's LSE."""
        if sink is not None:
            return finalize_with_sink(self.row_max[0], self.row_sum[0], sink)
        return output_scale(self.row_sum[0]), log_sum_exp(self.row_max[0], self.row_sum[0])
