"""Where a finished row goes: to O and the LSE, or to the workspace if its keys are split."""

from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute, select_

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.cache import Sequence
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.softmax import finalize_with_sink, log_sum_exp, output_scale
from fmhatune_kernels.prefill.params import Params
from fmhatune_kernels.prefill.work import Work


def place_of(params: Params, sequence: Sequence, kv_head: Int32, row: Int32) -> Coord:
    """The indices in Q, O and the LSE of a sequence's packed `row`."""
    token, head = divmod(row, params.heads.by_group)
    return Coord(sequence.start + token, kv_head * params.heads.group + head, sequence.batch)


def place_in(params: Params, work: Work, row: Int32) -> Coord:
    return place_of(params, work.sequence, work.kv_head, row)


def row_start(tensor: cute.Tensor, at: Coord) -> cute.Pointer:
    """The address of a row of O. Offsets may pass 32 bits."""
    return tensor[Int64(at.batch), Int64(at.row), Int64(at.head), None].iterator


def normalize(params: Params, at: Coord, row_max: Float32, row_sum: Float32, writes: Boolean) -> Float32:
    """The factor that normalizes a row that has seen all its keys. A thread that `writes` stores the LSE."""
    if params.sinks is None:
        scale, lse = output_scale(row_sum), log_sum_exp(row_max, row_sum)
    else:
        scale, lse = finalize_with_sink(row_max, row_sum, params.sinks[at.head])

    def store() -> None:
        params.lse[at.batch, at.head, at.row] = lse

    when(writes & (params.store_lse != 0), store)
    return scale


def finish_row(params: Params, work: Work, row: Int32, row_max: Float32, row_sum: Float32, writes: Any) -> Float32:
    """Stores a row's LSE or, for a split, its `row_max` and `row_sum`. Returns the factor for its O.

    A split's O is stored as it stands, and a sink is left to the combine launch, which counts it once.
    """
    writes, split = (row < work.rows) & writes, work.partial >= 0

    def store_stats() -> None:
        params.partial_stats[work.partial + row, 0] = row_max
        params.partial_stats[work.partial + row, 1] = row_sum

    when(writes & split, store_stats)
    scale = normalize(params, place_in(params, work, row), row_max, row_sum, writes & ~split)
    return Float32(select_(split, Float32(1), scale))
