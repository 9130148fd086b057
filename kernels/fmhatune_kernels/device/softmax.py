"""The parts of the online softmax that do not depend on how a row is spread over threads. It works in base 2.

`row_max` is what is subtracted from a row's scaled scores before they are exponentiated. Any value gives the same
result as long as P stays in range, so it need not be the true maximum. `row_sum` is the sum of the row's P.
"""

import math

import cutlass
from cutlass import Boolean, Float32, cute

from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.device.scaling import LOG2_E

_LN_2 = math.log(2)
# `row_max` starts finite, so that masked scores give exp2(-inf) = 0 and never -inf minus -inf.
INITIAL_ROW_MAX = -3.0e38
# A lazy `row_max` may trail the true maximum by this much. P then reaches 256, which fp16 holds.
_RESCALE_THRESHOLD = 8.0
# The largest P that a speculative step accepts. fp16 ends at 65,504; with bf16, it is O that must not overflow.
LARGEST_P = {"fp16": 2.0**15, "bf16": 2.0**30}


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def is_huge(row_max: Float32) -> Boolean:
    """Whether `row_max` is so far from 0 that scaled scores must be rounded, as it was, before it is subtracted.

    An FMA is more accurate, but it leaves the rounding error of `row_max` in the largest score's exponent. Up to 2^22
    that error is under 1/4. From about 2^28 on, it alone would make P overflow or vanish.
    """
    return cute.arch.fmax(row_max, -row_max) > 2.0**22


def rounded_product(score: Float32, scale_log2: Float32) -> Float32:
    """A scaled score, rounded as `row_max` was, so that a huge one cancels against it. ptxas never fuses `mul.rn`."""
    return ptx("mul.rn.f32 $0, $1, $2;", [Float32], score, scale_log2, pure=True)[0]


def next_row_max(row_max: Float32, tile_max: Float32, lazy: bool) -> Float32:
    """`row_max` after a KV tile whose largest scaled score is `tile_max`. A lazy one ignores a small rise."""
    if lazy:
        return Float32(cutlass.select_(tile_max > row_max + _RESCALE_THRESHOLD, tile_max, row_max))
    return cute.arch.fmax(tile_max, row_max)


def output_scale(row_sum: Float32) -> Float32:
    """The factor that normalizes a finished row of O. It is 0 for a row that saw no key."""
    return Float32(cutlass.select_(row_sum == 0.0, Float32(0), cute.arch.rcp_approx(row_sum)))


def log_sum_exp(row_max: Float32, row_sum: Float32) -> Float32:
    """A finished row's LSE, in natural units. It is -inf for a row that saw no key."""
    return (row_max + cute.math.log2(row_sum, fastmath=True)) * _LN_2


def finalize_with_sink(row_max: Float32, row_sum: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """`output_scale` and `log_sum_exp` for a row whose denominator also has exp(`sink`).

    The sink joins only here, so the main loop never sees it. The denominator is taken relative to the larger of the
    sink and `row_max`, so nothing overflows however far apart they are. A row that saw no key has only its sink.
    """
    gap = sink * LOG2_E - row_max
    smaller = exp2(cute.arch.fmin(gap, -gap))
    sink_leads = (gap > 0.0) | (row_sum == 0.0)
    keys_factor = Float32(cutlass.select_(sink_leads, smaller, Float32(1)))
    sink_term = Float32(cutlass.select_(sink_leads, Float32(1), smaller))
    denominator = row_sum * keys_factor + sink_term
    # The sink stays in natural units here, since the largest floats have no finite counterpart in base 2.
    offset = Float32(cutlass.select_(sink_leads, sink, row_max * _LN_2))
    lse = offset + cute.math.log2(denominator, fastmath=True) * _LN_2
    return keys_factor * cute.arch.rcp_approx(denominator), lse
