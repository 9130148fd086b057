"""The end of a work item. The softmax warps store each row's LSE or statistics, and the correction warps its O."""

from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from fmhatune_kernels.device.branches import either, for_each, when
from fmhatune_kernels.prefill import outputs
from fmhatune_kernels.prefill.work import Work
from fmhatune_kernels.sm100 import correction, epilogue, row_copy
from fmhatune_kernels.sm100.cta import Thread
from fmhatune_kernels.sm100.gemm import as_matrix
from fmhatune_kernels.sm100.plan import ROWS
from fmhatune_kernels.sm100.prefill.cta import PrefillCta
from fmhatune_kernels.sm100.softmax_step import Row
from fmhatune_kernels.sm100.work_tiles import WorkTile

_PARTIAL_COLUMNS = 8  # A head size is a multiple of so many, which fill a sector of 32 bytes.


def _own_row(item: Work, thread: Thread, q_stage: Any) -> Int32:
    return item.first_row + q_stage * ROWS + thread.row


def finish_row(cta: PrefillCta, thread: Thread, work: WorkTile, row: Row) -> None:
    item, softmax = cta.ring.read(work.index), row.softmax
    own = _own_row(item, thread, row.q_stage)
    o_scale = outputs.finish_row(cta.params, item, own, softmax.row_max[0], softmax.row_sum[0], Boolean(True))
    correction.send_scale(cta, thread, row.q_stage, work.index, o_scale)


def _store_whole(cta: PrefillCta, thread: Thread, index: Int32, q_stage: Int32, o_scale: Float32) -> None:
    item = cta.ring.read(index)
    row = _own_row(item, thread, q_stage)
    start = outputs.row_start(cta.params.o, outputs.place_in(cta.params, item, row))

    def store(part: int, chunks: epilogue.Chunks) -> None:
        when(row < item.rows, lambda: epilogue.store_vectors(cta, start, part, chunks))

    epilogue.drain_o(cta, thread, q_stage, index, o_scale, store)


def _store_split(cta: PrefillCta, thread: Thread, index: Int32, q_stage: Int32) -> None:
    item, pipeline = cta.ring.read(index), cta.pipeline("O", q_stage)
    row = _own_row(item, thread, q_stage)

    def store(chunk: Int32) -> None:
        values = row_copy.load_tmem(as_matrix(cta.o(q_stage)), thread.warp, chunk, _PARTIAL_COLUMNS)
        row_copy.wait_for_tmem_loads()
        target = cute.local_tile(cta.params.partial_o[item.partial + row, None], (_PARTIAL_COLUMNS,), (chunk,))
        when(row < item.rows, lambda: target.store(values.load()))

    pipeline.consumer_wait(index)
    for_each(0, cta.plan.spec.head_size_v // _PARTIAL_COLUMNS, store)
    pipeline.consumer_release(index)


def run_correction_warps(cta: PrefillCta, thread: Thread) -> None:
    """Stores each item's O. The softmax is speculative, and so rescales O itself."""

    def store(index: Int32, q_stage: Int32) -> None:
        o_scale = correction.receive_scale(cta, thread, q_stage, index)
        either(
            cute.arch.make_warp_uniform(cta.ring.read(index).partial) < 0,
            lambda: _store_whole(cta, thread, index, q_stage, o_scale),
            lambda: _store_split(cta, thread, index, q_stage),
        )

    cta.for_each_work_tile(lambda work: for_each(0, cta.plan.q_stages, lambda q_stage: store(work.index, q_stage)))
