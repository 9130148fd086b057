"""Turns scores into P, on the MUFU or by a polynomial. Blackwell's packed instructions take floats in pairs."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, select_
from cutlass.cute.arch import add_packed_f32x2, fma_packed_f32x2, fmax, sub_packed_f32x2

from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.device.softmax import exp2, is_huge, rounded_product
from fmhatune_kernels.sm100.plan import CHUNK, Plan

Pair = tuple[Float32, Float32]
Chunk = Sequence[Float32]  # `CHUNK` columns of a row

# Floats of this size are one apart: adding it rounds to an integer, which lands in the low bits.
_ROUNDER = 1.5 * 2**23
# The polynomial's exponents are clamped to this, on both sides. At the lower end the result is exactly 0.
_REACH = 127.0
_SPAN = 2 * _REACH
# The polynomials of each group of so many pairs start when the sum has come within `_LEAD` pairs of the group.
_GROUP, _LEAD = 8, 6
# 2^f for |f| <= 1/2, from the highest power down: the least maximum relative error (1.02e-4) with 2^0 exactly 1.
POLYNOMIAL = (0.05500895157456398, 0.2422110140323639, 0.6932829022407532, 1.0)


def is_large(row_max: Float32) -> Boolean:
    """Whether `row_max` is too far from 0 for the polynomial. Up to 2^11, rounding moves its P by about 1e-4."""
    return fmax(row_max, -row_max) > 2.0**11


def _both(value: Float32 | float) -> Pair:
    return Float32(value), Float32(value)


def _fma(a: Float32, b: Float32, c: Float32, clamp: str = "") -> Float32:
    return ptx(f"fma.rn{clamp}.f32 $0, $1, $2, $3;", [Float32], a, b, c, pure=True)[0]


def _by_polynomial(share: Pair) -> Pair:
    """2^x on the FMA units, as 2^f times 2^n, with n the nearest integer to x. `share` is x's place in its reach."""
    shifted = fma_packed_f32x2(share, _both(_SPAN), _both(_ROUNDER - _REACH))
    fraction = fma_packed_f32x2(share, _both(_SPAN), sub_packed_f32x2(_both(_ROUNDER - _REACH), shifted))
    power = _both(POLYNOMIAL[0])
    for coefficient in POLYNOMIAL[1:]:
        power = fma_packed_f32x2(power, fraction, _both(coefficient))
    low, high = (p.bitcast(Int32) + (n.bitcast(Int32) << 23) for p, n in zip(power, shifted, strict=True))
    return low.bitcast(Float32), high.bitcast(Float32)


class Exponentials:
    """Turns the chunks of one row of S into P, first to last, and adds them up."""

    def __init__(self, plan: Plan, scale_log2: Float32, row_max: Float32) -> None:
        self._plan, self._scale_log2, self._row_max = plan, scale_log2, row_max
        self._sums: list[Pair] = []  # after each pair, in two chains so that one hides the other's latency

    def _add(self, p: Pair) -> Pair:
        self._sums.append(add_packed_f32x2(self._sums[-2], p) if len(self._sums) > 1 else p)
        return p

    def total(self) -> Float32:
        low, high = add_packed_f32x2(*self._sums[-2:])
        return low + high

    def _share_offset(self) -> Float32:
        """The offset that takes a score to its place in the polynomial's reach, for the group of pairs that starts.

        ptxas would start all the polynomials first, as they take longest, and leave the MUFU idle meanwhile. So the
        offset is made to depend on an earlier sum, times 0. If that sum is not finite, the step is void anyway.
        """
        offset = 0.5 - self._row_max * (1 / _SPAN)
        return _fma(self._sums[-_LEAD][0], Float32(0), offset) if len(self._sums) >= _LEAD else offset

    def of_chunk(self, scores: Chunk) -> Chunk:
        """The next chunk's P. `row_max` must not be large."""
        p: list[Float32] = []
        for index in range(0, CHUNK, 2):
            pair = scores[index], scores[index + 1]
            if index % (2 * _GROUP) == 0:
                offset = self._share_offset()
            if 2 * len(self._sums) in self._plan.poly_columns:
                # An FMA clamps to 0 and 1 for nothing.
                low, high = (_fma(score, self._scale_log2 * (1 / _SPAN), offset, ".sat") for score in pair)
                p += self._add(_by_polynomial((low, high)))
            else:
                low, high = fma_packed_f32x2(pair, _both(self._scale_log2), _both(-self._row_max))
                p += self._add((exp2(low), exp2(high)))
        return p

    def of_chunk_slowly(self, scores: Chunk) -> Chunk:
        """`of_chunk` for any `row_max`. Scaled scores are rounded only where it is huge."""
        huge, scale, row_max = is_huge(self._row_max), self._scale_log2, self._row_max
        exponents = (select_(huge, rounded_product(s, scale) - row_max, _fma(s, scale, -row_max)) for s in scores)
        p = [exp2(Float32(exponent)) for exponent in exponents]
        for index in range(0, CHUNK, 2):
            self._add((p[index], p[index + 1]))
        return p
