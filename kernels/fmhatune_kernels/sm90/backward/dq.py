"""A step's part of dQ in a pass over keys: dS K, which is added to the Q tile's accumulator in global memory.

Each of the two consumers computes one piece over all of the CTA's keys, so it reads the other's dS too. The
accumulator keeps the order of the registers, in which every access of a warp is 512 adjacent bytes.
"""

from typing import Any

from cutlass import Boolean, Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode

from fmhatune_kernels.backward import bulk
from fmhatune_kernels.backward.finish import DqOrder
from fmhatune_kernels.backward.passes import FLOAT_BYTES
from fmhatune_kernels.backward.q_tiles import FLOATS, copy_floats, run_of, vector_at
from fmhatune_kernels.device.branches import when
from fmhatune_kernels.sm90 import fragments
from fmhatune_kernels.sm90.backward.cta import Cta, ds_buffer
from fmhatune_kernels.sm90.backward.gemm import held, make_mma, transposed
from fmhatune_kernels.sm90.backward.plan import Pass
from fmhatune_kernels.sm90.plan import MMA_ROWS

_LANES, _WARPS = 32, 4


def _gemm_shape(plan: Pass) -> tuple[int, int]:
    queries, channels = plan.dq_piece
    return (channels, queries) if plan.config.dq_transposed else (queries, channels)


def _piece(plan: Pass, warpgroup: Any) -> tuple[Any, Any]:
    """Which piece a consumer has, along the queries and along the channels."""
    return (0, warpgroup) if plan.dq_piece[0] == plan.config.tile_m else (warpgroup, 0)


def accumulator_order(plan: Pass) -> DqOrder:
    """Where each value of the accumulator belongs. Its vectors are in the order of (warp, register, lane)."""
    gemm_rows, gemm_columns = _gemm_shape(plan)
    per_mma_tile = gemm_columns // 8
    per_thread = gemm_rows // MMA_ROWS * per_mma_tile

    def order(vector: Int32) -> list[tuple[Int32, Int32]]:
        lane, of_warp = Uint32(vector) % _LANES, Uint32(vector) // _LANES
        warp, of_thread = of_warp // per_thread, of_warp % per_thread
        row = Int32(of_thread // per_mma_tile * MMA_ROWS + warp % _WARPS * 16 + lane // 4)
        column = Int32(of_thread % per_mma_tile * 8 + lane % 4 * 2)
        first_query, first_channel = (
            index * size for index, size in zip(_piece(plan, Int32(warp // _WARPS)), plan.dq_piece, strict=True)
        )
        places = [(row + down, column + right) for down in (0, 8) for right in (0, 1)]
        if plan.config.dq_transposed:
            places = [(query, channel) for channel, query in places]
        return [(first_query + query, first_channel + channel) for query, channel in places]

    return order


class DqAdder:
    """One consumer's piece of dQ."""

    def __init__(self, cta: Cta, warp: Int32) -> None:
        """`warp` counts the warps of both consumers."""
        plan, (rows, columns) = cta.plan, _gemm_shape(cta.plan)
        self._cta, self._warp, self._by_tma = cta, warp, plan.dq_by_tma
        self._mma = make_mma(plan, columns, "smem", OperandMajorMode.MN, OperandMajorMode.MN)
        self._values = fragments.accumulator(self._mma, rows, columns)
        self._warp_floats = cute.size(self._values) * _LANES
        self._staged = vector_at(cta.pointer("dq", Float32), warp, self._warp_floats).iterator
        self._lane_offset = cute.assume(held(cute.arch.lane_idx() * FLOATS), divby=FLOATS)
        pieces = zip(("ds", "resident_score"), plan.dq_piece, _piece(plan, warp >> 2), strict=True)
        self._ds, self._k = (
            cute.local_tile(transposed(cta.tiles(region)), (size, plan.resident_rows), (index, 0, None))
            for region, size, index in pieces
        )

    def issue(self, step_number: Int32, item: Int32) -> None:
        """Issues the GEMM of a step, whose K is that `item` of its pipeline. Both consumers' dS must be there."""
        operands = [(self._ds, ds_buffer(step_number)), (self._k, self._cta.pipeline("resident_score").stage(item))]
        (a, a_stage), (b, b_stage) = operands[::-1] if self._cta.plan.config.dq_transposed else operands
        a = fragments.smem_operand_a(self._mma, a)[None, None, None, a_stage]
        b = fragments.smem_operand_b(self._mma, b)[None, None, None, b_stage]
        fragments.issue_gemm(self._mma, self._values, a, b, accumulate=Boolean(False))

    def _target(self, q_tile: Int32) -> cute.Pointer:
        return run_of(self._cta.params.dq_accum, q_tile * (2 * _WARPS) + self._warp, self._warp_floats)

    def store(self, q_tile: Int32, wanted: Any = True) -> None:
        """Takes the completed piece out of the registers: to shared memory, or straight to the accumulator."""
        vectors = [vector_at(self._values.iterator, n, FLOATS) for n in range(cute.size(self._values) // FLOATS)]

        def add() -> None:
            target = self._target(q_tile) + self._lane_offset
            for index, vector in enumerate(vectors):
                bulk.add_from_registers(vector, target, index * _LANES * FLOATS * FLOAT_BYTES)

        if not self._by_tma:
            when(Boolean(wanted), add)
            return
        self.drain()
        for index, vector in enumerate(vectors):
            copy_floats(vector, vector_at(self._staged + self._lane_offset, index * _LANES, FLOATS))

    def send(self, q_tile: Int32, wanted: Any = True) -> None:
        """Has TMA add the stored piece to the accumulator. Each warp sends its own part, and waits for no other."""
        if self._by_tma:
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            when(Boolean(wanted), lambda: bulk.add(self._staged, self._target(q_tile), self._warp_floats * FLOAT_BYTES))

    def drain(self) -> None:
        """Waits until TMA has read the piece that this warp last sent."""
        if self._by_tma:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
