"""A consumer warpgroup's registers, and the operations that `mainloop.py` puts in order."""

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm90 import epilogue, fragments
from fmhatune_kernels.sm90.cta import Cta
from fmhatune_kernels.sm90.fragments import by_rows
from fmhatune_kernels.sm90.plan import WARPGROUP
from fmhatune_kernels.sm90.softmax import Softmax, scale_rows


class Consumer:
    """One consumer warpgroup, which computes S = Q K', the softmax and O += P V for its rows of each work tile.

    The K and V pipelines count their items by `step`, and the Q pipeline by `work_index`.
    """

    softmax_kind = Softmax

    def __init__(self, cta: Cta, warpgroup: Int32) -> None:
        plan, config = cta.plan, cta.plan.config
        element, rows = element_type(plan.spec), plan.warpgroup_rows
        self.cta, self.plan, self.config, self.warpgroup = cta, plan, config, warpgroup
        self.q_pipeline = cta.q_pipeline(warpgroup)
        self.k_pipeline = cta.k_pipeline()
        self.v_pipeline = cta.v_pipeline()
        self.qk_mma = fragments.make_mma(element, config.tile_n, config.q_path, OperandMajorMode.K)
        self.pv_mma = fragments.make_mma(element, plan.padded_hd_v, config.p_path, OperandMajorMode.MN)
        self.s = fragments.accumulator(self.qk_mma, rows, config.tile_n)
        self.o = fragments.accumulator(self.pv_mma, rows, plan.padded_hd_v)
        self.k = fragments.smem_operand_b(self.qk_mma, cta.k_smem())
        v = cta.v_smem()
        v_transposed = cute.make_tensor(v.iterator, cute.select(v.layout, mode=[1, 0, 2]))
        self.v = fragments.smem_operand_b(self.pv_mma, v_transposed)
        if config.q_path == "rmem":
            self.q = cute.make_rmem_tensor(self.qk_mma.partition_shape_A((rows, plan.padded_hd)), element)
        else:
            self.q = fragments.smem_operand_a(self.qk_mma, cta.q_smem(warpgroup))
        self.p = cute.make_rmem_tensor_like(self.s, element)
        if config.p_path == "rmem":
            self.p_operand = fragments.as_operand(self.p)
        else:
            self.p_operand = fragments.smem_operand_a(self.pv_mma, cta.p_smem(warpgroup))
        thread_rows = cute.size(by_rows(self.s), mode=[0])
        self.softmax = self.softmax_kind.create(cta.params.scaling.scale_log2, thread_rows, config.rescale == "lazy")

    def mask_and_first_row(self, work: Coord) -> tuple[Mask, Int32]:
        """A work tile's mask, and this warpgroup's first row in its sequence."""
        return self.cta.mask(work), self.cta.warpgroup_start(self.warpgroup, work).row

    def _output_rows(self, work: Coord) -> tuple[Coord, Int32]:
        """Where this warpgroup's rows of a work tile start in O and the LSE, and where their sequence ends."""
        return self.cta.params.seqlens.queries.in_tensor(self.cta.warpgroup_start(self.warpgroup, work))

    def pingpong_wait(self) -> None:
        """Waits for this warpgroup's ping-pong slot, in which it alone issues GEMMs."""
        if self.plan.pingpong:
            cute.arch.barrier(barrier_id=self.plan.pingpong_barrier(self.warpgroup), number_of_threads=2 * WARPGROUP)

    def pingpong_arrive(self) -> None:
        """Hands the ping-pong slot to the next warpgroup."""
        if self.plan.pingpong:
            following = Int32(cutlass.select_(self.warpgroup == self.plan.warpgroups - 1, 0, self.warpgroup + 1))
            cute.arch.barrier_arrive(barrier_id=self.plan.pingpong_barrier(following), number_of_threads=2 * WARPGROUP)

    def wait_for_q(self, work_index: Int32) -> None:
        self.q_pipeline.consumer_wait(work_index)
        if self.config.q_path == "rmem":
            q_smem = self.cta.q_smem(self.warpgroup)[None, None, self.q_pipeline.stage(work_index)]
            fragments.load_operand(self.qk_mma, q_smem, self.q)

    def issue_qk(self, work_index: Int32, step: Int32) -> None:
        q = self.q if self.config.q_path == "rmem" else self.q[None, None, None, self.q_pipeline.stage(work_index)]
        k = self.k[None, None, None, self.k_pipeline.stage(step)]
        fragments.issue_gemm(self.qk_mma, self.s, q, k, accumulate=Boolean(False))

    def release_qk_operands(self, work_index: Int32, step: Int32, kv_tile: Int32, first: bool) -> None:
        """Releases K's stage after the QK GEMM, and Q's buffer as soon as neither Q nor O needs it."""
        self.k_pipeline.consumer_release(step)
        if self.config.o_path == "rmem" and self.config.q_path == "smem":
            when(kv_tile == 0, lambda: self.q_pipeline.consumer_release(work_index))
        elif self.config.o_path == "rmem" and first:
            cute.arch.sync_warp()
            self.q_pipeline.consumer_release(work_index)

    def issue_pv(self, step: Int32, accumulate: Boolean) -> None:
        v = self.v[None, None, None, self.v_pipeline.stage(step)]
        fragments.issue_gemm(self.pv_mma, self.o, self.p_operand, v, accumulate)

    def wait_for_pv(self, step: Int32) -> None:
        """Waits for the step's PV GEMM to complete, and releases V's stage."""
        wait_group(0)
        self.v_pipeline.consumer_release(step)

    def apply_mask(self, mask: Mask, first_row: Int32, kv_tile: Int32) -> None:
        """Sets the masked scores to -inf. Limits are taken from the thread's first column, so columns are constants."""
        scores, windowed = by_rows(self.s), self.plan.spec.window
        first_column = kv_tile * self.config.tile_n + 2 * fragments.lane_in_row()
        for row in range(self.softmax.rows):
            end = mask.key_end(first_row + fragments.row_of(row)) - first_column
            begin = mask.key_begin(first_row + fragments.row_of(row)) - first_column if windowed else None
            for column in range(cute.size(scores, mode=[1])):
                seen = end > fragments.column_of(column)
                if begin is not None:
                    seen &= begin <= fragments.column_of(column)
                scores[row, column] = Float32(cutlass.select_(seen, scores[row, column], -Float32.inf))

    def rescale_o(self) -> None:
        def rescale() -> None:
            scale_rows(by_rows(self.o), self.softmax.acc_scale)

        if self.softmax.lazy:
            when(self.softmax.needs_rescale(), rescale)
        else:
            rescale()

    def write_p(self) -> None:
        """Rounds the exponentiated S into the PV GEMM's operand P. The previous PV GEMM must have completed."""
        fragments.convert(self.s, self.p)
        self.publish_p()

    def publish_p(self) -> None:
        """Copies P from registers to shared memory, if the PV GEMM reads it there."""
        if self.config.p_path == "smem":
            fragments.store_to_smem(self.qk_mma, self.p, self.cta.p_smem(self.warpgroup))
            cute.arch.barrier(barrier_id=self.plan.p_barrier(self.warpgroup), number_of_threads=WARPGROUP)

    def _cheapest_work_tile(self, work_index: Int32, work: Coord) -> Coord:
        """`work` itself if the main loop holds it anyway. If not, it is computed again, which spares registers."""
        held = self.plan.spec.causal or self.config.o_path == "rmem"
        return work if held else self.cta.work_tile(work_index)

    def finalize_softmax(self, work_index: Int32, work: Coord) -> list[Float32]:
        """Stores a work tile's LSE, and returns the factors that normalize its rows of O."""
        params = self.cta.params
        sink = params.sinks[self._cheapest_work_tile(work_index, work).head] if self.plan.spec.sinks else None
        o_scales, lse = self.softmax.finalize(sink)

        def store() -> None:
            epilogue.store_lse(params.lse, *self._output_rows(self._cheapest_work_tile(work_index, work)), lse)

        when(params.store_lse != 0, store)
        return o_scales

    def store_o(self, work_index: Int32, work: Coord, o_scales: list[Float32]) -> None:
        """Normalizes O and stores it: to global memory, or to its Q's buffer, from which the Q warp sends it by TMA."""
        scale_rows(by_rows(self.o), o_scales)
        if self.config.o_path == "rmem":
            epilogue.store_output(self.cta.params.o_gmem, *self._output_rows(work), self.o)
            return
        o_smem = self.cta.o_smem(self.warpgroup)[None, None, self.q_pipeline.stage(work_index)]
        fragments.store_to_smem(self.pv_mma, fragments.converted(self.o, o_smem.element_type), o_smem)
        cute.arch.sync_warp()
        self.q_pipeline.consumer_release(work_index)
