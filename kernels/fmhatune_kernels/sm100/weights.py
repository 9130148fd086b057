"""The arithmetic of online softmax, in base 2, for a thread that has a row to itself. Floats travel in pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint32, cute
from cutlass.cute.arch import add_packed_f32x2, fma_packed_f32x2, fmax, sub_packed_f32x2

from fmhatune_kernels.sm100.plan import CHUNK, Plan

Pair = tuple[Float32, Float32]

# A row's reference starts finite, so that masked scores give exp2(-inf) = 0 and never -inf minus -inf.
_FLOOR = -3.0e38
# A lazy reference may trail the maximum by this much. Weights then reach 256, which fp16 holds.
_SLACK = 8.0
# Floats of this size are one apart: adding it rounds to an integer, which lands in the low bits.
_ROUNDER = 1.5 * 2**23
# 2^f for |f| <= 1/2, from the highest power down: the least maximum relative error (1.02e-4) with 2^0 exactly 1.
POLYNOMIAL = (0.05500895157456398, 0.2422110140323639, 0.6932829022407532, 1.0)
_SUMS = 4  # partial sums: two chains of pairs, so that one hides the other's latency


def _both(value: Float32 | float) -> Pair:
    return Float32(value), Float32(value)


def _exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def _exp2_by_polynomial(x: Pair) -> Pair:
    """2^x = 2^f 2^n, with n the nearest integer. At -127 the exponent field is 0, so a masked score gives exactly 0."""
    x = fmax(x[0], -127.0), fmax(x[1], -127.0)
    shifted = add_packed_f32x2(x, _both(_ROUNDER))
    fraction = sub_packed_f32x2(x, sub_packed_f32x2(shifted, _both(_ROUNDER)))
    power = _both(POLYNOMIAL[0])
    for coefficient in POLYNOMIAL[1:]:
        power = fma_packed_f32x2(power, fraction, _both(coefficient))
    low, high = (p.bitcast(Int32) + (n.bitcast(Int32) << 23) for p, n in zip(power, shifted, strict=True))
    return low.bitcast(Float32), high.bitcast(Float32)


def _takes_polynomial(plan: Plan, pair: int) -> bool:
    """Spreads the plan's share evenly along the row, so that the MUFU and the FMA units work side by side."""
    pairs = plan.config.tile_n // 2
    return (pair + 1) * plan.poly_pairs // pairs > pair * plan.poly_pairs // pairs


def _bits_below(column: Int32) -> Uint32:
    above = cutlass.min(cutlass.max(CHUNK - column, 0), CHUNK)
    return Uint32(cutlass.select_(above == CHUNK, Uint32(0), Uint32(0xFFFFFFFF) >> Uint32(above)))


def hide(scores: cute.Tensor, visible: Int32, passed: Int32 | None) -> None:
    """Masks a chunk before column `passed` and from `visible` on. Tests of a word's bits compile to a few moves."""
    bits = _bits_below(visible) if passed is None else _bits_below(visible) & ~_bits_below(passed)
    for column in range(CHUNK):
        seen = (bits & Uint32(1 << column)) != 0
        scores[column] = Float32(cutlass.select_(seen, scores[column], Float32(-math.inf)))


def maximum(chunks: Sequence[cute.Tensor], *others: Float32) -> Float32:
    """Four chains of three-way maxima."""
    values = [*others, *(chunk[column] for chunk in chunks for column in range(CHUNK))]
    while len(values) > 2:
        chains = min(4, len(values) // 3)
        values = [fmax(*values[at : 3 * chains : chains]) for at in range(chains)] + values[3 * chains :]
    return fmax(*values) if len(values) == 2 else values[0]


@dataclass(frozen=True)
class Row:
    """The reference that a row's scores are taken against, and the sum of its weights so far."""

    plan: Plan
    scale_log2: Float32
    reference: cute.Tensor
    sums: cute.Tensor

    @classmethod
    def start(cls, plan: Plan, scale_log2: Float32) -> "Row":
        row = cls(plan, scale_log2, cute.make_rmem_tensor(1, Float32), cute.make_rmem_tensor(_SUMS, Float32))
        row.reference.fill(_FLOOR)
        row.sums.fill(0.0)
        return row

    def follow(self, peak: Float32) -> Float32:
        """Moves the reference to a block's largest score. Gives the factor that this asks of all that came before."""
        old, peak = self.reference[0], peak * self.scale_log2
        new = Float32(cutlass.select_(peak > old + _SLACK, peak, old)) if self.plan.lazy else fmax(peak, old)
        self.reference[0] = new
        return _exp2(old - new)

    def weigh(self, scores: cute.Tensor, chunk: int, factor: Float32) -> None:
        """Turns a block's chunk number `chunk` into weights, in place. The block's first also applies `factor`."""
        scale, offset, sums = _both(self.scale_log2), _both(-self.reference[0]), self.sums
        for at in range(0, CHUNK, 2):
            column, chain = chunk * CHUNK + at, at % _SUMS
            x = fma_packed_f32x2((scores[at], scores[at + 1]), scale, offset)
            pair = _exp2_by_polynomial(x) if _takes_polynomial(self.plan, column // 2) else (_exp2(x[0]), _exp2(x[1]))
            scores[at], scores[at + 1] = pair
            before = sums[chain], sums[chain + 1]
            after = fma_packed_f32x2(before, _both(factor), pair) if column < _SUMS else add_packed_f32x2(before, pair)
            sums[chain], sums[chain + 1] = after

    def finish(self) -> tuple[Float32, Float32]:
        """The normaliser, and the log-sum-exp in natural units: 0 and -inf if the row saw no key."""
        total = (self.sums[0] + self.sums[1]) + (self.sums[2] + self.sums[3])
        inverse = Float32(cutlass.select_(total == 0.0, Float32(0), cute.arch.rcp_approx(total)))
        return inverse, (self.reference[0] + cute.math.log2(total, fastmath=True)) * math.log(2)
