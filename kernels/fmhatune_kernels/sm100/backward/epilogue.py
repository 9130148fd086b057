"""Stores a finished work tile's gradients. Each softmax warpgroup takes its share of the columns.

Lanes 16 apart hold adjacent vectors of one row, so each store from registers fills whole sectors of 32 bytes.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute

from fmhatune_kernels.backward.cta import resident_and_streamed
from fmhatune_kernels.backward.passes import FLOAT_BYTES
from fmhatune_kernels.backward.q_tiles import FLOATS
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device import ptx
from fmhatune_kernels.device.branches import for_each, when
from fmhatune_kernels.device.vectors import VECTOR
from fmhatune_kernels.sm100.backward import fragments
from fmhatune_kernels.sm100.backward.cta import Cta
from fmhatune_kernels.sm100.backward.fragments import HALF
from fmhatune_kernels.sm100.plan import CHUNK, WARP

# The first row and column of each load of a chunk.
_PIECES = [(row, column) for row in (0, HALF) for column in range(0, CHUNK, 2 * VECTOR)]


def _store_vector(cta: Cta, target: cute.Tensor, address: Any, values: Sequence[Float32]) -> None:
    if target.element_type is Float32:
        for first in range(0, VECTOR, FLOATS):
            ptx.store("global", address + first * FLOAT_BYTES, *values[first : first + FLOATS])
    else:
        words = (ptx.pack(cta.plan.spec.dtype, *values[first : first + 2]) for first in range(0, VECTOR, 2))
        ptx.store("global", address, *words)


def _store_gradient(cta: Cta, name: str, warpgroup: Int32, warp: Int32, work: Work) -> None:
    """A work tile with no step has nothing in tensor memory, and stores zeros."""
    plan, target, lane = cta.plan, getattr(cta.params, name), cute.arch.lane_idx()
    resident, _ = resident_and_streamed(plan, cta.params.seqlens)
    at, end = resident.in_tensor(work.at._replace(row=work.at.row + warp * WARP + (lane & (HALF - 1))))
    chunks = (plan.hd_v if name == "dv" else plan.hd) // CHUNK // plan.softmax_warpgroups

    def store_chunk(chunk: Int32) -> None:
        values = cute.make_rmem_tensor((VECTOR, len(_PIECES)), Float32)
        values.fill(0)

        def load() -> None:
            corner = cta.tmem_address(name) + fragments.lanes_of(warp) + chunk * CHUNK
            addresses = [corner + (row << 16) + column for row, column in _PIECES]
            loaded = fragments.load_and_wait(f"16x32bx2.x{VECTOR}", addresses, VECTOR, suffix=f", {VECTOR}")
            for index, value in enumerate(value for piece in loaded for value in piece):
                values[index] = value if name == "dv" else value * cta.params.scale

        def store_piece(piece: int, row: Int32, column: Int32) -> None:
            address = ptx.address_of(target, at.batch, row, at.head, column)
            vector = [values[index, piece] for index in range(VECTOR)]
            when((row < end) & (column < target.shape[3]), lambda: _store_vector(cta, target, address, vector))

        when(work.tiles > 0, load)
        for piece, (row, column) in enumerate(_PIECES):
            store_piece(piece, at.row + row, chunk * CHUNK + (lane >> 4) * VECTOR + column)

    for_each(warpgroup * chunks, (warpgroup + 1) * chunks, store_chunk)


def store_gradients(cta: Cta, warpgroup: Int32, warp: Int32, work: Work, work_item: Int32) -> None:
    """Stores dV and the score gradient, each once its last GEMM has completed."""
    for name in ("dv", "score_gradient"):
        if name in cta.plan.pipelines:
            when(work.tiles > 0, lambda name=name: cta.pipeline(name).consumer_wait(work_item))
            _store_gradient(cta, name, warpgroup, warp, work)
