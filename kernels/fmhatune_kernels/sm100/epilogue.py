"""Stores a finished work tile's O and LSE.

Each warp sends its 32 rows of O by TMA, `STORE_COLUMNS` at a time, through a staging buffer in shared memory that is
its alone. So the epilogue needs no barrier between warps.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm100 import row_copy
from fmhatune_kernels.sm100.cta import Cta, Thread
from fmhatune_kernels.sm100.gemm import as_matrix
from fmhatune_kernels.sm100.plan import CHUNK, STORE_COLUMNS, WARP, WARPS


def wait_for_staging_buffer() -> None:
    """Waits until TMA has read what this warp last put in its staging buffer."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


def _fill_staging_buffer(staging: cute.Tensor, o: cute.Tensor, thread: Thread, index: Int32, o_scale: Float32) -> None:
    chunks = STORE_COLUMNS // CHUNK
    for chunk in range(chunks):
        values = row_copy.load_tmem(o, thread.warp, index * chunks + chunk, CHUNK)
        row_copy.wait_for_tmem_loads()
        row_copy.scale(values, o_scale)
        rounded = row_copy.converted(values, staging.element_type)
        if chunk == 0:
            wait_for_staging_buffer()
        row_copy.store_smem(staging, thread.row & (WARP - 1), chunk, rounded)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()


def _send_staging_buffer(cta: Cta, staging: cute.Tensor, at: Coord, index: Int32) -> None:
    smem, gmem = cta.params.o.partition(at, staging, column=index * STORE_COLUMNS)
    with cute.arch.elect_one():
        cute.copy(cta.params.o.atom, smem, gmem)
    cute.arch.cp_async_bulk_commit_group()


@cute.jit
def store_o(cta: Cta, thread: Thread, work: Coord, q_stage: Any, last_step: Int32, o_scale: Float32) -> None:
    """Waits for the PV GEMM of `last_step`, and stores this warp's rows of O, each times its thread's `o_scale`."""
    start = cta.params.seqlens.queries.for_tma_store(cta.q_stage_start(work, q_stage))
    at = start._replace(row=start.row + thread.warp * WARP)
    staging = cta.tma_box("O", thread.warpgroup * WARPS + thread.warp)
    cta.pipeline("O", q_stage).consumer_wait(last_step)
    for index in cutlass.range(cta.plan.padded_hd_v // STORE_COLUMNS, unroll=1):
        _fill_staging_buffer(staging, as_matrix(cta.o(q_stage)), thread, index, o_scale)
        _send_staging_buffer(cta, staging, at, index)
    cta.pipeline("O", q_stage).consumer_release(last_step)


@cute.jit
def store_lse(cta: Cta, thread: Thread, work: Coord, q_stage: Any, value: Float32) -> None:
    """Stores the LSE of this thread's row, if the caller wants it and the row lies within its sequence."""
    at, end = cta.params.seqlens.queries.in_tensor(cta.q_stage_start(work, q_stage))
    row, lse = at.row + thread.row, cta.params.lse
    if (cta.params.store_lse != 0) & (row < end):
        lse[at.batch, at.head, row] = value
