"""Partial results: a row's unnormalized O over some of its keys, with their maximum and sum. And where they lie."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from fmhatune_kernels.decode.cta import Cta
from fmhatune_kernels.decode.plan import STATISTICS
from fmhatune_kernels.decode.queries import place_of
from fmhatune_kernels.decode.work import Split, Work
from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.ptx import address_of, load, pack, store
from fmhatune_kernels.device.softmax import INITIAL_ROW_MAX, exp2, finalize_with_sink, log_sum_exp, output_scale

COLUMNS = 4  # of O that a thread handles at once


class Partial(NamedTuple):
    """`COLUMNS` neighbouring columns of one row."""

    row_max: Float32
    row_sum: Float32
    o: tuple[Float32, ...]

    @staticmethod
    def of(words: Sequence[Float32]) -> "Partial":
        return Partial(words[0], words[1], tuple(words[2:]))

    @staticmethod
    def of_no_keys() -> "Partial":
        return Partial(Float32(INITIAL_ROW_MAX), Float32(0), (Float32(0),) * COLUMNS)

    @property
    def words(self) -> list[Float32]:
        return [self.row_max, self.row_sum, *self.o]


def merged(partials: Sequence[Partial]) -> Partial:
    """The partial result over all their keys. The order of the sums is fixed, so the bits are too."""
    if len(partials) == 1:
        return partials[0]
    row_max = functools.reduce(cute.arch.fmax, (each.row_max for each in partials))
    factors = [exp2(each.row_max - row_max) for each in partials]
    weighted = [[factor * word for word in each.words[1:]] for factor, each in zip(factors, partials, strict=True)]
    return Partial.of([row_max, *(sum(terms[1:], terms[0]) for terms in zip(*weighted, strict=True))])


def shared_row(cta: Cta, key_warp: Int32, row: Int32) -> Int32:
    """The address in shared memory of one warp's partial result for a row of the work tile."""
    plan = cta.plan
    return cta.smem + plan.partials_offset + 4 * plan.partial_floats * (key_warp * plan.config.tile_m + row)


def of_cta(cta: Cta, row: Int32, column: Int32) -> Partial:
    """The CTA's partial result, from those that its warps have left in shared memory."""
    statistics = 4 * (cta.plan.partial_floats - STATISTICS)
    rows = [shared_row(cta, Int32(key_warp), row) for key_warp in range(cta.plan.key_warps)]
    words = [
        load("shared", at + statistics, Float32, 2) + load("shared", at + 4 * column, Float32, COLUMNS) for at in rows
    ]
    return merged([Partial.of(each) for each in words])


def workspace_row(work: Work, split: Split, index: Int32, row: Int32) -> Int64:
    """The address of a row of the partial result of split number `index` of this split's work tile.

    A work tile's first split is the last of its share, and takes its CTA's second place. Any other takes the first.
    """
    cta = (work.share - split.index + index) * work.kv_heads + work.kv_head
    rows = Int64(2 * cta + Int32(index == 0)) * work.plan.config.tile_m + Int64(row)
    return address_of(work.params.partials) + rows * (4 * (work.plan.spec.head_size_v + STATISTICS))


def store_partial(work: Work, split: Split, row: Int32, column: Int32, partial: Partial) -> None:
    address = workspace_row(work, split, split.index, row)
    store("global", address + Int64(4 * column), *partial.o)
    statistics = address + 4 * work.plan.spec.head_size_v
    when(column == 0, lambda: store("global", statistics, partial.row_max, partial.row_sum))


def store_output(work: Work, split: Split, row: Int32, column: Int32, whole: Partial) -> None:
    """Normalizes a result over all the row's keys, and writes O and the LSE. A sink joins only here, and so once."""
    spec, params = work.plan.spec, work.params
    batch, query, head = place_of(work, split, row)
    if spec.sinks:
        sink = load("global", address_of(params.sinks, head), Float32)[0]
        factor, lse = finalize_with_sink(whole.row_max, whole.row_sum, sink)
    else:
        factor, lse = output_scale(whole.row_sum), log_sum_exp(whole.row_max, whole.row_sum)
    if spec.kv_dtype:
        factor = factor * params.v_scale.of(work.kv_head)
    pairs = [pack(spec.dtype, whole.o[first] * factor, whole.o[first + 1] * factor) for first in range(0, COLUMNS, 2)]
    store("global", address_of(params.o, batch, query, head, column), *pairs)
    when(
        (column == 0) & (params.store_lse != 0),
        lambda: store("global", address_of(params.lse, batch, head, query), lse),
    )
