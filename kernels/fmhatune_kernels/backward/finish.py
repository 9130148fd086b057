"""The kernels that end a backward pass: they turn the workspace's sums into gradients."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.backward.q_tiles import FLOATS, THREADS, QTiles, copy_floats, divide, run_of, vector_at
from fmhatune_kernels.backward.workspace import Workspace
from fmhatune_kernels.device.branches import for_each, when
from fmhatune_kernels.device.sequences import Sequences
from fmhatune_kernels.device.vectors import VECTOR, copy_vector

# The order of a Q tile's values in `dq_accum`: from the number of a vector of 4 floats, the row and column of each.
DqOrder = Callable[[Int32], list[tuple[Int32, Int32]]]
_WARPS = THREADS // 32


def _follow_the_previous_launch() -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()


def _load_floats(pointer: cute.Pointer, vector: Any) -> cute.Tensor:
    values = cute.make_rmem_tensor(FLOATS, Float32)
    copy_floats(vector_at(pointer, vector, FLOATS), values)
    return values


def _convert_dq(workspace: Workspace, order: DqOrder, given: Any, stream: Any) -> None:
    """Scales and rounds dQ. A CTA puts a Q tile's values in order in shared memory, and then stores whole rows."""
    tile_m, size = workspace.tile_m, workspace.tile_m * workspace.dq_columns
    pitch = workspace.dq_columns + VECTOR  # The padding spreads a column over the banks.
    row_vectors = workspace.spec.hd // VECTOR

    @cute.kernel(preprocess=False)
    def convert_dq(dq_accum: cute.Tensor, dq: cute.Tensor, queries: Sequences, scale: Float32) -> None:
        _follow_the_previous_launch()
        thread = cute.arch.thread_idx()[0]
        tile, start = QTiles(queries, dq.shape[2], tile_m).of_cta()
        first, end = queries.in_tensor(start)
        run = run_of(dq_accum, tile, size)
        shared = cute.arch.get_dyn_smem(dq.element_type, alignment=16)
        ordered = cute.make_tensor(shared, cute.make_layout((tile_m, pitch), stride=(pitch, 1)))

        def put_in_order(vector: Int32, values: cute.Tensor) -> None:
            for index, (row, column) in enumerate(order(vector)):
                ordered[row, column] = (values[index] * scale).to(dq.element_type)

        def store(row: Int32, vector: Int32) -> None:
            values = cute.make_rmem_tensor(VECTOR, dq.element_type)
            copy_vector(vector_at(shared, row * (pitch // VECTOR) + vector, VECTOR), values)
            copy_vector(values, vector_at(dq[first.batch, first.row + row, first.head, None].iterator, vector, VECTOR))

        # Every load is issued before the first is used.
        vectors = [thread + ahead for ahead in range(0, size // FLOATS, THREADS)]
        loaded = [_load_floats(run, cutlass.min(vector, size // FLOATS - 1)) for vector in vectors]
        for vector, values in zip(vectors, loaded, strict=True):
            when(vector < size // FLOATS, lambda vector=vector, values=values: put_in_order(vector, values))
        cute.arch.sync_threads()
        for ahead in range(0, tile_m * row_vectors, THREADS):
            row, vector = divide(thread + ahead, row_vectors)
            when(row < cutlass.min(end - first.row, tile_m), lambda row=row, vector=vector: store(row, vector))

    batch, rows, heads, _ = given.dq.shape
    queries = Sequences(rows, given.starts_q)
    convert_dq(given.dq_accum, given.dq, queries, given.scale).launch(
        grid=(QTiles(queries, heads, tile_m).per_head * heads * batch, 1, 1),
        block=(THREADS, 1, 1),
        smem=tile_m * pitch * 2,
        stream=stream,
        use_pdl=True,
    )


@cute.jit
def _sum_group(by_head: cute.Tensor, gradient: cute.Tensor, batch: Int32, row: Int32) -> None:
    """Writes one row of dK or dV, for every KV head: the sum of its query heads' parts, in their order."""
    _, _, kv_heads, hd = gradient.shape
    group = by_head.shape[2] // kv_heads
    for index in cutlass.range(
        cute.arch.thread_idx()[0], kv_heads * (hd // FLOATS), cute.arch.block_dim()[0], unroll=1
    ):
        kv_head, vector = divide(index, hd // FLOATS)
        total = _load_floats(by_head[batch, row, kv_head * group, None].iterator, vector)
        for member in cutlass.range(1, group, unroll=4):
            part = _load_floats(by_head[batch, row, kv_head * group + member, None].iterator, vector)
            total.store(total.load() + part.load())
        target = vector_at(gradient[batch, row, kv_head, None].iterator, vector, FLOATS)
        target.store(total.load().to(gradient.element_type))


def _sum_heads(given: Any, stream: Any) -> None:
    """Adds up dK and dV over each group of query heads. A CTA takes one key, unless that belongs to no sequence."""

    @cute.kernel(preprocess=False)
    def sum_heads(dk_by_head: Any, dk: Any, dv_by_head: Any, dv: Any, keys: Sequences) -> None:
        _follow_the_previous_launch()
        batch, row = divide(cute.arch.block_idx()[0], keys.rows)

        def sum_both() -> None:
            _sum_group(dk_by_head, dk, batch, row)
            _sum_group(dv_by_head, dv, batch, row)

        if keys.starts is None:
            sum_both()
        else:
            when((row >= keys.start(Int32(0))) & (row < keys.start(keys.starts.shape[0] - 1)), sum_both)

    batch, rows, _, _ = given.dk.shape
    kernel = sum_heads(given.dk_by_head, given.dk, given.dv_by_head, given.dv, Sequences(rows, given.starts_k))
    kernel.launch(grid=(batch * rows, 1, 1), block=(64, 1, 1), stream=stream, use_pdl=True)


def _sum_sink_terms(workspace: Workspace, given: Any, stream: Any) -> None:
    """Adds up each sink's gradient over its head's rows. One CTA does so, which makes the order the same every time."""

    @cute.kernel(preprocess=False)
    def sum_sink_terms(sink_terms: cute.Tensor, dsinks: cute.Tensor, queries: Sequences) -> None:
        _follow_the_previous_launch()
        tiles = QTiles(queries, dsinks.shape[0], workspace.tile_m)
        head, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        vectors, total = tiles.per_head * (workspace.tile_m // FLOATS), cute.make_rmem_tensor(1, Float32)
        total.fill(0)

        def add(sweep: Int32) -> None:
            batch, vector = divide(thread + sweep * THREADS, vectors)
            run = run_of(sink_terms, (batch * tiles.heads + head) * tiles.per_head, workspace.tile_m)
            terms = _load_floats(run, vector)
            total[0] += terms.load().reduce(cute.ReductionOp.ADD, 0.0, 0)

        for_each(Int32(0), (sink_terms.shape[0] * vectors - thread + THREADS - 1) // THREADS, add)
        for apart in (16, 8, 4, 2, 1):
            total[0] += cute.arch.shuffle_sync_bfly(total[0], apart)
        by_warp = cute.make_tensor(cute.arch.get_dyn_smem(Float32, alignment=16), _WARPS)
        by_warp[thread >> 5] = total[0]
        cute.arch.sync_threads()

        def store() -> None:
            dsinks[head] = by_warp.load().reduce(cute.ReductionOp.ADD, 0.0, 0)

        when(thread == 0, store)

    kernel = sum_sink_terms(given.sink_terms, given.dsinks, Sequences(given.q.shape[1], given.starts_q))
    kernel.launch(grid=(given.q.shape[2], 1, 1), block=(THREADS, 1, 1), smem=4 * _WARPS, stream=stream, use_pdl=True)


def finish(workspace: Workspace, given: Any, stream: Any, dq_order: DqOrder | None = None) -> None:
    """Launches those of the kernels that the workspace calls for. One with `dq_columns` needs a `dq_order`."""
    if dq_order:
        _convert_dq(workspace, dq_order, given, stream)
    if workspace.by_head:
        _sum_heads(given, stream)
    if workspace.spec.sinks:
        _sum_sink_terms(workspace, given, stream)
