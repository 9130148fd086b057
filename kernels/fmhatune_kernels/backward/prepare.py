"""The kernel that starts a backward pass: it works out each row's delta, and clears the accumulators."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.backward.q_tiles import FLOATS, THREADS, QTiles, copy_floats, divide, run_of, vector_at
from fmhatune_kernels.backward.workspace import Workspace
from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.scaling import LOG2_E
from fmhatune_kernels.device.sequences import Coord, Sequences
from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.device.vectors import VECTOR, copy_vector

_LANES_PER_ROW = 8  # They read 128 adjacent bytes at once.
_ROWS_AT_ONCE = THREADS // _LANES_PER_ROW


class _Params(NamedTuple):
    """The kernel's arguments, by their names in the signature. Those that the spec or the workspace lacks are None."""

    o: cute.Tensor
    do: cute.Tensor
    lse: cute.Tensor
    dlse: cute.Tensor
    has_dlse: Int32
    sinks: Any
    starts_q: Any
    starts_k: Any
    dq: cute.Tensor
    dk: cute.Tensor
    dv: cute.Tensor
    lse_log2: cute.Tensor
    delta: cute.Tensor
    sink_terms: Any
    dq_accum: Any
    dq_turns: Any


def _zeros(size: int, element: Any) -> cute.Tensor:
    zeros = cute.make_rmem_tensor(size, element)
    zeros.fill(0)
    return zeros


def _load_vector(tensor: cute.Tensor, at: Coord, vector: Int32) -> Any:
    values = cute.make_rmem_tensor(VECTOR, tensor.element_type)
    copy_vector(vector_at(tensor[at.batch, at.row, at.head, None].iterator, vector, VECTOR), values)
    return values.load().to(Float32)


def _row_product(params: _Params, at: Coord) -> Float32:
    """A row's dO . O, in each of the lanes that share the row. No load is conditional, so all are issued together."""
    vectors, total = params.o.shape[3] // VECTOR, Float32(0)
    for first in range(0, vectors, _LANES_PER_ROW):
        vector = first + (cute.arch.lane_idx() & (_LANES_PER_ROW - 1))
        o, do = (_load_vector(tensor, at, cutlass.min(vector, vectors - 1)) for tensor in (params.o, params.do))
        total += Float32(cutlass.select_(vector < vectors, (o * do).reduce(cute.ReductionOp.ADD, 0.0, 0), Float32(0)))
    for apart in (4, 2, 1):
        total += cute.arch.shuffle_sync_bfly(total, apart)
    return total


def _row_values(params: _Params, at: Coord, product: Float32, in_sequence: Any) -> dict[str, Float32]:
    """What the workspace holds for a row, by the names of its tensors."""
    lse, dlse = params.lse[at.batch, at.head, at.row], _zeros(1, Float32)

    def load_dlse() -> None:
        dlse[0] = params.dlse[at.batch, at.head, at.row]

    when(params.has_dlse != 0, load_dlse)
    live, delta = in_sequence & (lse != -Float32.inf), product - dlse[0]
    values = {"lse_log2": (lse * LOG2_E, Float32.inf), "delta": (delta, 0.0)}
    if params.sinks is not None:
        values["sink_terms"] = (-delta * cute.math.exp(params.sinks[at.head] - lse), 0.0)
    return {name: Float32(cutlass.select_(live, value, Float32(idle))) for name, (value, idle) in values.items()}


def _write_rows(params: _Params, tiles: QTiles, tile: Int32, start: Coord) -> None:
    """Writes the values of a tile's rows. Of the lanes that share several rows, each finishes another one."""
    first, end = tiles.queries.in_tensor(start)
    thread = cute.arch.thread_idx()[0]
    first_row, lane = divide(thread, _LANES_PER_ROW)

    def inside_tensor(row: Int32) -> Coord:
        return first._replace(row=cutlass.max(cutlass.min(first.row + row, end - 1), 0))

    product = Float32(0)
    for sweep, ahead in enumerate(range(0, tiles.tile_m, _ROWS_AT_ONCE)):
        of_sweep = _row_product(params, inside_tensor(first_row + ahead))
        product = Float32(cutlass.select_(lane == sweep, of_sweep, product))
    row = first_row + lane * _ROWS_AT_ONCE

    def write() -> None:
        for name, value in _row_values(params, inside_tensor(row), product, first.row + row < end).items():
            run = run_of(getattr(params, name), tile, tiles.tile_m)
            cute.make_tensor(run, tiles.tile_m)[row] = value

    when(row < tiles.tile_m, write)


def _clear_accumulators(params: _Params, workspace: Workspace, tile: Int32) -> None:
    thread, size = cute.arch.thread_idx()[0], workspace.tile_m * workspace.dq_columns
    for first in range(0, size // FLOATS, THREADS):
        run = run_of(params.dq_accum, tile, size)
        target = vector_at(run, first + thread, FLOATS)
        when(first + thread < size // FLOATS, lambda target=target: copy_floats(_zeros(FLOATS, Float32), target))

    def clear_turn() -> None:
        run = run_of(params.dq_turns, tile, workspace.turns)
        cute.make_tensor(run, workspace.turns)[thread] = Int32(0)

    if workspace.turns:
        when(thread < workspace.turns, clear_turn)


@cute.jit
def _clear_rows_of_no_sequence(gradient: cute.Tensor, starts: cute.Tensor) -> None:
    """Zeroes the gradient of the rows before a packed batch's first sequence and after its last, such as padding."""
    _, rows, heads, hd = gradient.shape
    sequences = Sequences(rows, starts)
    begin = sequences.start(Int32(0))
    owned = cutlass.max(sequences.start(starts.shape[0] - 1) - begin, 0)
    thread, zeros = cute.arch.thread_idx()[0], _zeros(VECTOR, gradient.element_type)
    for stray in cutlass.range(cute.arch.block_idx()[0], rows - owned, cute.arch.grid_dim()[0], unroll=1):
        row = stray + Int32(cutlass.select_(stray < begin, 0, owned))
        for index in cutlass.range(thread, heads * (hd // VECTOR), THREADS, unroll=1):
            head, vector = divide(index, hd // VECTOR)
            target = vector_at(gradient[0, row, head, None].iterator, vector, VECTOR)
            copy_vector(zeros, target)


def prepare(workspace: Workspace, given: Given, stream: Any) -> None:
    """Launches the kernel, with a CTA for each Q tile."""

    def tiles_of(params: _Params) -> QTiles:
        return QTiles(Sequences(params.o.shape[1], params.starts_q), params.o.shape[2], workspace.tile_m)

    @cute.kernel(preprocess=False)
    def prepare_backward(params: _Params) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        tiles = tiles_of(params)
        tile, start = tiles.of_cta()
        _write_rows(params, tiles, tile, start)
        _clear_accumulators(params, workspace, tile)
        if workspace.spec.varlen:
            _clear_rows_of_no_sequence(params.dq, params.starts_q)
            _clear_rows_of_no_sequence(params.dk, params.starts_k)
            _clear_rows_of_no_sequence(params.dv, params.starts_k)

    params = _Params(*(getattr(given, name, None) for name in _Params._fields))
    batch, _, heads, _ = given.o.shape
    grid = (tiles_of(params).per_head * heads * batch, 1, 1)
    prepare_backward(params).launch(grid=grid, block=(THREADS, 1, 1), stream=stream)
