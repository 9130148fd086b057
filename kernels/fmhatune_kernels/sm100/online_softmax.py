"""The online softmax for a thread that has a row to itself. Blackwell's packed instructions take floats in pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint32, cute
from cutlass.cute.arch import add_packed_f32x2, fma_packed_f32x2, fmax, sub_packed_f32x2

from fmhatune_kernels.device.softmax import (
    INITIAL_ROW_MAX,
    exp2,
    finalize_with_sink,
    log_sum_exp,
    next_row_max,
    output_scale,
)
from fmhatune_kernels.sm100.plan import CHUNK, Plan

Pair = tuple[Float32, Float32]

# Floats of this size are one apart: adding it rounds to an integer, which lands in the low bits.
_ROUNDER = 1.5 * 2**23
# 2^f for |f| <= 1/2, from the highest power down: the least maximum relative error (1.02e-4) with 2^0 exactly 1.
POLYNOMIAL = (0.05500895157456398, 0.2422110140323639, 0.6932829022407532, 1.0)
_PARTIAL_SUMS = 4  # two chains of pairs, so that one hides the other's latency


def _both(value: Float32 | float) -> Pair:
    return Float32(value), Float32(value)


def _exp2_by_polynomial(x: Pair) -> Pair:
    """2^x on the FMA units, as 2^f times 2^n, with n the nearest integer to x.

    x is clamped at -127, where the result's exponent field is 0, so a masked score gives exactly 0.
    """
    x = fmax(x[0], -127.0), fmax(x[1], -127.0)
    shifted = add_packed_f32x2(x, _both(_ROUNDER))
    fraction = sub_packed_f32x2(x, sub_packed_f32x2(shifted, _both(_ROUNDER)))
    power = _both(POLYNOMIAL[0])
    for coefficient in POLYNOMIAL[1:]:
        power = fma_packed_f32x2(power, fraction, _both(coefficient))
    low, high = (p.bitcast(Int32) + (n.bitcast(Int32) << 23) for p, n in zip(power, shifted, strict=True))
    return low.bitcast(Float32), high.bitcast(Float32)


def _takes_polynomial(plan: Plan, pair: int) -> bool:
    """Whether a pair of columns uses the polynomial. They are spread evenly, to keep the MUFU and the FMA both busy."""
    pairs = plan.config.tile_n // 2
    return (pair + 1) * plan.poly_pairs // pairs > pair * plan.poly_pairs // pairs


def _bits_below(column: Int32) -> Uint32:
    above = cutlass.min(cutlass.max(CHUNK - column, 0), CHUNK)
    return Uint32(cutlass.select_(above == CHUNK, Uint32(0), Uint32(0xFFFFFFFF) >> Uint32(above)))


def apply_mask(scores: cute.Tensor, begin: Int32 | None, end: Int32) -> None:
    """Sets a chunk's scores to -inf before column `begin` and from column `end` on.

    The mask is a word of bits, because ptxas turns its tests into a few moves to predicates, not a compare a column.
    """
    bits = _bits_below(end) if begin is None else _bits_below(end) & ~_bits_below(begin)
    for column in range(CHUNK):
        seen = (bits & Uint32(1 << column)) != 0
        scores[column] = Float32(cutlass.select_(seen, scores[column], Float32(-math.inf)))


def maximum(chunks: Sequence[cute.Tensor], *others: Float32) -> Float32:
    """The largest of the chunks' scores and the `others`, by four chains of Blackwell's three-way maximum."""
    values = [*others, *(chunk[column] for chunk in chunks for column in range(CHUNK))]
    while len(values) > 2:
        chains = min(4, len(values) // 3)
        values = [fmax(*values[chain : 3 * chains : chains]) for chain in range(chains)] + values[3 * chains :]
    return fmax(*values) if len(values) == 2 else values[0]


@dataclass(frozen=True)
class RowSoftmax:
    """The softmax state of one row. Its `row_sum` is the total of the `partial_sums`."""

    plan: Plan
    scale_log2: Float32
    row_max: cute.Tensor
    partial_sums: cute.Tensor

    @classmethod
    def create(cls, plan: Plan, scale_log2: Float32) -> "RowSoftmax":
        row_max = cute.make_rmem_tensor(1, Float32)
        partial_sums = cute.make_rmem_tensor(_PARTIAL_SUMS, Float32)
        row_max.fill(INITIAL_ROW_MAX)
        partial_sums.fill(0.0)
        return cls(plan, scale_log2, row_max, partial_sums)

    def update_row_max(self, largest_score: Float32) -> Float32:
        """Takes in a KV tile's largest score. Returns `acc_scale`, the factor that O and the sum so far now need."""
        old = self.row_max[0]
        new = next_row_max(old, largest_score * self.scale_log2, self.plan.lazy)
        self.row_max[0] = new
        return exp2(old - new)

    def exponentiate(self, scores: cute.Tensor, chunk: int, acc_scale: Float32) -> None:
        """Turns chunk number `chunk` of a KV tile's scores into P, in place. Chunk 0 also rescales the sum so far."""
        scale, offset, sums = _both(self.scale_log2), _both(-self.row_max[0]), self.partial_sums
        for index in range(0, CHUNK, 2):
            column = chunk * CHUNK + index
            chain = index % _PARTIAL_SUMS
            x = fma_packed_f32x2((scores[index], scores[index + 1]), scale, offset)
            p = _exp2_by_polynomial(x) if _takes_polynomial(self.plan, column // 2) else (exp2(x[0]), exp2(x[1]))
            scores[index], scores[index + 1] = p
            so_far = sums[chain], sums[chain + 1]
            if column < _PARTIAL_SUMS:
                sums[chain], sums[chain + 1] = fma_packed_f32x2(so_far, _both(acc_scale), p)
            else:
                sums[chain], sums[chain + 1] = add_packed_f32x2(so_far, p)

    def finalize(self, sink: Float32 | None) -> tuple[Float32, Float32]:
        """The factor that normalizes the finished row of O, and the row's LSE."""
        sums = self.partial_sums
        row_sum = (sums[0] + sums[1]) + (sums[2] + sums[3])
        if sink is not None:
            return finalize_with_sink(self.row_max[0], row_sum, sink)
        return output_scale(row_sum), log_sum_exp(self.row_max[0], row_sum)
