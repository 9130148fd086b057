"""Stores a finished work tile's O and LSE.

O leaves `STORE_COLUMNS` at a time. Each warp sends its 32 rows by TMA, through a staging buffer in shared memory that
is its alone, so the epilogue needs no barrier between warps. Or each thread stores its own row from registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.device.vectors import VECTOR, copy_vector
from fmhatune_kernels.sm100 import row_copy
from fmhatune_kernels.sm100.cta import Cta, Thread
from fmhatune_kernels.sm100.gemm import as_matrix
from fmhatune_kernels.sm100.plan import O_CHUNK, STORE_COLUMNS, WARP, WARPS

Chunks = list[cute.Tensor]  # the `STORE_COLUMNS` of one store, rounded


def wait_for_staging_buffer() -> None:
    """Waits until TMA has read what this warp last put in its staging buffer."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


def _load_rounded(cta: Cta, thread: Thread, q_stage: Any, index: int, o_scale: Float32) -> Chunks:
    o, count, chunks = as_matrix(cta.o(q_stage)), STORE_COLUMNS // O_CHUNK, []
    for chunk in range(index * count, (index + 1) * count):
        values = row_copy.load_tmem(o, thread.warp, chunk, O_CHUNK)
        row_copy.wait_for_tmem_loads()
        row_copy.scale(values, o_scale)
        chunks.append(row_copy.converted(values, element_type(cta.plan.spec)))
    return chunks


def _store_by_tma(cta: Cta, thread: Thread, start: Coord, index: int, chunks: Chunks) -> None:
    start = cta.params.seqlens.queries.for_tma_store(start)
    at = start._replace(row=start.row + thread.warp * WARP)
    staging = cta.tma_box("O", thread.warpgroup * WARPS + thread.warp)
    wait_for_staging_buffer()
    lane = thread.row & (WARP - 1)
    for chunk, values in enumerate(chunks):
        row_copy.store_smem(staging, lane, chunk, values)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
    smem, gmem = cta.params.o.partition(at, staging, column=index * STORE_COLUMNS)
    with cute.arch.elect_one():
        cute.copy(cta.params.o.atom, smem, gmem)
    cute.arch.cp_async_bulk_commit_group()


def store_vectors(cta: Cta, row: cute.Pointer, index: int, chunks: Chunks) -> None:
    """Stores part number `index` of the row of O that starts at `row`."""
    vectors = [cute.local_tile(values, (VECTOR,), (part,)) for values in chunks for part in range(O_CHUNK // VECTOR)]
    for column, vector in zip(range(index * STORE_COLUMNS, cta.plan.spec.head_size_v, VECTOR), vectors, strict=False):
        copy_vector(vector, cute.make_tensor(row + column, VECTOR))


@cute.jit
def _store_from_registers(cta: Cta, thread: Thread, start: Coord, index: cutlass.Constexpr, chunks: Chunks) -> None:
    at, end = cta.params.seqlens.queries.in_tensor(start)
    row = at.row + thread.row
    if row < end:
        store_vectors(cta, cta.params.o_gmem[at.batch, row, at.head, None].iterator, index, chunks)


def drain_o(
    cta: Cta, thread: Thread, q_stage: Any, item: Int32, o_scale: Float32, store: Callable[[int, Chunks], None]
) -> None:
    """Waits for a work tile's last PV GEMM, and has this warp's rows of O stored, each times its thread's `o_scale`.

    The next work tile needs O's columns, so the last stores wait in registers, and O is released before they leave.
    """
    plan = cta.plan
    stores = range(plan.padded_hd_v // STORE_COLUMNS)
    cta.pipeline("O", q_stage).consumer_wait(item)
    for index in stores[: -plan.held_stores]:
        store(index, _load_rounded(cta, thread, q_stage, index, o_scale))
    held = {index: _load_rounded(cta, thread, q_stage, index, o_scale) for index in stores[-plan.held_stores :]}
    cta.pipeline("O", q_stage).consumer_release(item)
    for index, chunks in held.items():
        store(index, chunks)


def store_o(cta: Cta, thread: Thread, work: Coord, q_stage: Any, item: Int32, o_scale: Float32) -> None:
    store = _store_by_tma if cta.plan.stages_o else _store_from_registers
    drain_o(cta, thread, q_stage, item, o_scale, partial(store, cta, thread, cta.q_stage_start(work, q_stage)))


@cute.jit
def store_lse(cta: Cta, thread: Thread, work: Coord, q_stage: Any, value: Float32) -> None:
    """Stores the LSE of this thread's row, if the caller wants it and the row lies within its sequence."""
    at, end = cta.params.seqlens.queries.in_tensor(cta.q_stage_start(work, q_stage))
    row, lse = at.row + thread.row, cta.params.lse
    if (cta.params.store_lse != 0) & (row < end):
        lse[at.batch, at.head, row] = value
