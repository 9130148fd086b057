"""The combine launch. A warp joins the splits of one row, in a fixed order, so every run gives the same bits."""

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.ptx import LANES, divide
from fmhatune_kernels.device.softmax import INITIAL_ROW_MAX, exp2
from fmhatune_kernels.prefill.outputs import normalize, place_of, row_start
from fmhatune_kernels.prefill.params import Params
from fmhatune_kernels.prefill.table import COMBINED

WARPS = 16  # of a CTA
CTAS_PER_SM = 2
_COLUMNS = 4  # adjacent ones that a lane takes


def _own_columns(params: Params) -> list[Int32]:
    """Where each of this lane's vectors starts in a row. The last may lie past the row's end."""
    return [start + cute.arch.lane_idx() * _COLUMNS for start in range(0, params.o.shape[3], LANES * _COLUMNS)]


def _vector(row: cute.Pointer, column: Int32) -> cute.Tensor:
    return cute.make_tensor(row + cute.assume(column, divby=_COLUMNS), _COLUMNS)


def _add_split(params: Params, partial: Int32, weight: Float32, sums: cute.Tensor) -> None:
    for index, column in enumerate(_own_columns(params)):
        within = cutlass.min(column, params.o.shape[3] - _COLUMNS)
        values = _vector(params.partial_o[partial, None].iterator, within).load()
        sums[None, index].store(sums[None, index].load() + values * weight)


def _store(params: Params, row: cute.Pointer, sums: cute.Tensor, scale: Float32) -> None:
    for index, column in enumerate(_own_columns(params)):
        rounded = (sums[None, index].load() * scale).to(params.o.element_type)
        when(column < params.o.shape[3], lambda column=column, rounded=rounded: _vector(row, column).store(rounded))


@cute.jit
def _combine_row(params: Params, number: Int32) -> None:
    entry, place = params.table.find(COMBINED, number)
    sequence, stats = entry.sequence, params.partial_stats
    rows = sequence.queries * params.heads.group
    first, pitch = entry.first_partial + place, rows * params.heads.kv_heads
    row_max = Float32(INITIAL_ROW_MAX)
    for split in cutlass.range(cute.arch.lane_idx(), entry.splits, LANES, unroll=1):
        row_max = cute.arch.fmax(row_max, stats[first + split * pitch, 0])
    row_max = cute.arch.warp_reduction(row_max, cute.arch.fmax)
    row_sum = Float32(0)
    sums = cute.make_rmem_tensor((_COLUMNS, len(_own_columns(params))), Float32)
    sums.fill(0.0)
    for split in cutlass.range(entry.splits, unroll=4):
        partial = first + split * pitch
        weight = exp2(stats[partial, 0] - row_max)
        row_sum += weight * stats[partial, 1]
        _add_split(params, partial, weight, sums)
    kv_head = divide(place, rows)
    at = place_of(params, sequence, kv_head, place - kv_head * rows)
    _store(params, row_start(params.o, at), sums, normalize(params, at, row_max, row_sum, cute.arch.lane_idx() == 0))


@cute.jit
def combine_splits(params: Params) -> None:
    warp = cute.arch.block_idx()[0] * WARPS + cute.arch.make_warp_uniform(cute.arch.warp_idx())
    for number in cutlass.range(warp, params.table.header[COMBINED], cute.arch.grid_dim()[0] * WARPS, unroll=1):
        _combine_row(params, number)
