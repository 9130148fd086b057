"""A warp's rows of Q, loaded straight into registers, and the factor on each row's scores."""

import functools
from typing import NamedTuple

from cutlass import Float32, Int32, cute

from fmhatune_kernels.decode.cta import Cta
from fmhatune_kernels.decode.fragments import BLOCK, Fragments, Operand
from fmhatune_kernels.decode.work import Split, Work
from fmhatune_kernels.device.cache import clamp
from fmhatune_kernels.device.ptx import address_of, as_bits, as_float, load_if, pack, unpack, wait_for_earlier_launches

_MANTISSA_BITS, _BIAS = 23, 127
_FP16_TOP = 14  # the exponent that a row's largest element is given


class Queries(NamedTuple):
    """`factors` has one for each own row. It takes a score to its exponent, or with a soft cap to tanh's argument."""

    blocks: Operand
    factors: list[Float32]


def place_of(work: Work, split: Split, row: Int32) -> tuple[Int32, Int32, Int32]:
    """The batch, the query and the head in Q and O of a work tile's row."""
    group = work.params.group
    query, head = group.divmod(split.first_row + row)
    return split.sequence.batch, split.sequence.start + query, work.kv_head * group.value + head


def _as_fp16(pairs: list[Int32]) -> tuple[list[Int32], Float32]:
    """A bf16 row in fp16, and the power of 2 by which it was divided to fit.

    fp16 has the longer mantissa, so every element is exact unless it is under 2^-31 of the row's largest.
    """
    values = [unpack("bf16", pair) for pair in pairs]
    largest = functools.reduce(cute.arch.fmax, (cute.arch.fmax(value, -value) for pair in values for value in pair))
    for lane_bit in (1, 2):
        largest = cute.arch.fmax(largest, cute.arch.shuffle_sync_bfly(largest, lane_bit))
    exponent = clamp(as_bits(largest) >> _MANTISSA_BITS, _FP16_TOP + 1, 2 * _BIAS) - _FP16_TOP
    divisor, reciprocal = (as_float(each << _MANTISSA_BITS) for each in (exponent, 2 * _BIAS - exponent))
    return [pack("fp16", low * reciprocal, high * reciprocal) for low, high in values], divisor


def load_queries(cta: Cta, fragments: Fragments, split: Split, first_row: Int32) -> Queries:
    """The rows from `first_row` of the work tile. Rows and columns that Q does not have are zeros."""
    plan, params = cta.plan, cta.params
    wait_for_earlier_launches()
    factor = params.scaling.tanh_scale if plan.spec.softcap else params.scaling.scale_log2
    if plan.spec.kv_dtype:
        factor = factor * params.k_scale.of(cta.work.kv_head)
    blocks: Operand = {}
    factors = [factor] * fragments.own_rows
    for row_block in range(fragments.row_blocks):
        row = first_row + row_block * BLOCK + (fragments.lane >> 2)
        at = place_of(cta.work, split, row)
        pairs = [
            load_if(row < split.rows, "global", address_of(params.q, *at, fragments.q_column(block)), Int32(0))[0]
            if block * BLOCK < plan.spec.hd
            else Int32(0)
            for block in range(plan.k_chunks * plan.chunk_elements // BLOCK)
        ]
        if plan.gemm_dtype != plan.spec.dtype:
            pairs, divisor = _as_fp16(pairs)
            for own_row in sorted({fragments.own_row(row_block, neighbour) for neighbour in (0, 1)}):
                holder = 4 * (fragments.row(own_row) - row_block * BLOCK)
                factors[own_row] = factor * cute.arch.shuffle_sync(divisor, holder)
        blocks |= {(row_block, block): pair for block, pair in enumerate(pairs)}
    return Queries(blocks, factors)
