"""Partial results: a row's unnormalized O over some of its keys, with their maximum and sum. And where they lie."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from fmhatune_kernels.decode.cta import Cta
from fmhatune_kernels.decode.plan import FLOATS, STATISTICS, Plan
from fmhatune_kernels.decode.queries import place_of
from fmhatune_kernels.decode.work import Split, Work
from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.ptx import address_of, divide, load, load_if, pack, store
from fmhatune_kernels.device.softmax import INITIAL_ROW_MAX, exp2, finalize_with_sink, log_sum_exp, output_scale


class Piece(NamedTuple):
    """What one thread handles of a work tile's O: a few vectors of `FLOATS` columns, spread evenly over one row."""

    row: Int32
    columns: list[Int32]

    @staticmethod
    def numbered(plan: Plan, number: Int32) -> "Piece":
        row = divide(number, plan.row_pieces)
        place = number - row * plan.row_pieces
        return Piece(row, [(place + vector * plan.row_pieces) * FLOATS for vector in range(plan.piece_vectors)])

    @property
    def is_first_of_row(self) -> Boolean:
        return self.columns[0] == 0


class Partial(NamedTuple):
    """The partial result of one piece."""

    row_max: Float32
    row_sum: Float32
    o: list[Float32]

    @staticmethod
    def of(words: Sequence[Float32]) -> "Partial":
        return Partial(words[0], words[1], list(words[2:]))

    @staticmethod
    def of_no_keys(plan: Plan) -> "Partial":
        return Partial(Float32(INITIAL_ROW_MAX), Float32(0), [Float32(0)] * (plan.piece_vectors * FLOATS))

    @property
    def words(self) -> list[Float32]:
        return [self.row_max, self.row_sum, *self.o]

    def vector(self, number: int) -> list[Float32]:
        return self.o[number * FLOATS : (number + 1) * FLOATS]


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


def of_cta(cta: Cta, piece: Piece) -> Partial:
    """The CTA's partial result, from those that its warps have left in shared memory."""

    def of_warp(key_warp: int) -> Partial:
        row = shared_row(cta, Int32(key_warp), piece.row)
        row_max, row_sum = load("shared", row + 4 * (cta.plan.partial_floats - STATISTICS), Float32, 2)
        vectors = (load("shared", row + 4 * column, Float32, FLOATS) for column in piece.columns)
        return Partial(row_max, row_sum, [word for vector in vectors for word in vector])

    return merged([of_warp(key_warp) for key_warp in range(cta.plan.key_warps)])


def workspace_row(work: Work, split: Split, index: Int32, row: Int32) -> Int64:
    """The address of a row of the partial result of split number `index` of this split's work tile.

    A work tile's first split is the last of its share, and takes its CTA's second place. Any other takes the first.
    """
    cta = (work.share - split.index + index) * work.kv_heads + work.kv_head
    rows = (2 * cta + Int32(index == 0)) * work.plan.config.tile_m + row
    return address_of(work.params.partials) + Int64(rows) * (4 * (work.plan.spec.head_size_v + STATISTICS))


def store_partial(work: Work, split: Split, piece: Piece, partial: Partial) -> None:
    row = workspace_row(work, split, split.index, piece.row)
    for number, column in enumerate(piece.columns):
        store("global", row + Int64(4 * column), *partial.vector(number))
    statistics = row + 4 * work.plan.spec.head_size_v
    when(piece.is_first_of_row, lambda: store("global", statistics, partial.row_max, partial.row_sum))


def load_partial(plan: Plan, wanted: Boolean, row: Int64, piece: Piece) -> Partial:
    """A piece of a `workspace_row`, or if it is not wanted the result of no keys."""
    nothing = Partial.of_no_keys(plan)
    row_max, row_sum = load_if(wanted, "global.cg", row + 4 * plan.spec.head_size_v, nothing.row_max, nothing.row_sum)
    vectors = (load_if(wanted, "global.cg", row + Int64(4 * column), *nothing.vector(0)) for column in piece.columns)
    return Partial(row_max, row_sum, [word for vector in vectors for word in vector])


def store_output(work: Work, split: Split, piece: Piece, whole: Partial) -> None:
    """Normalizes a result over all the row's keys, and writes O and the LSE. A sink joins only here, and so once."""
    spec, params = work.plan.spec, work.params
    batch, query, head = place_of(work, split, piece.row)
    if spec.sinks:
        sink = load("global", address_of(params.sinks, head), Float32)[0]
        factor, lse = finalize_with_sink(whole.row_max, whole.row_sum, sink)
    else:
        factor, lse = output_scale(whole.row_sum), log_sum_exp(whole.row_max, whole.row_sum)
    if spec.kv_dtype:
        factor = factor * params.v_scale.of(work.kv_head)
    for number, column in enumerate(piece.columns):
        values = [value * factor for value in whole.vector(number)]
        pairs = [pack(spec.dtype, *values[first : first + 2]) for first in range(0, FLOATS, 2)]
        store("global", address_of(params.o, batch, query, head, column), *pairs)
    wants_lse = piece.is_first_of_row & (params.store_lse != 0)
    when(wants_lse, lambda: store("global", address_of(params.lse, batch, head, query), lse))
