"""A consumer warpgroup's registers, and the operations that `steps.py` puts in order."""

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.ptx import bits_from
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm90 import epilogue, fragments
from fmhatune_kernels.sm90.cta import Cta
from fmhatune_kernels.sm90.fragments import by_rows
from fmhatune_kernels.sm90.plan import WARPGROUP
from fmhatune_kernels.sm90.shares import Share
from fmhatune_kernels.sm90.softmax import Softmax, scale_rows

_WORD = 32  # bits


class Consumer:
    """One consumer warpgroup, which computes S = Q K', the softmax and O += P V for its rows of each work tile.

    The K and V pipelines count their items by `step`, and the Q pipeline by `work_index`.
    """

    def __init__(self, cta: Cta, warpgroup: Int32, headroom: Float32 | None = None) -> None:
        plan, config = cta.plan, cta.plan.config
        element, rows = element_type(plan.spec), plan.warpgroup_rows
        self.cta, self.plan, self.config, self.warpgroup = cta, plan, config, warpgroup
        self.q_pipeline = cta.q_pipeline(warpgroup)
        self.k_pipeline = cta.k_pipeline()
        self.v_pipeline = cta.v_pipeline()
        self.qk_mma = fragments.make_mma(element, config.tile_n, config.q_path, OperandMajorMode.K)
        self.pv_mma = fragments.make_mma(element, plan.spec.head_size_v, config.p_path, OperandMajorMode.MN)
        # Shared memory is laid out for this wider GEMM, which is never issued.
        self.padded_pv_mma = fragments.make_mma(element, plan.padded_hd_v, config.p_path, OperandMajorMode.MN)
        self.s = fragments.accumulator(self.qk_mma, rows, config.tile_n)
        self.o = fragments.accumulator(self.pv_mma, rows, plan.spec.head_size_v)
        self.k = fragments.hoisted(fragments.smem_operand_b(self.qk_mma, cta.k_smem()))
        v = cta.v_smem()
        v_transposed = cute.make_tensor(v.iterator, cute.select(v.layout, mode=[1, 0, 2]))
        self.v = fragments.hoisted(fragments.smem_operand_b(self.padded_pv_mma, v_transposed))
        if config.q_path == "rmem":
            self.q = cute.make_rmem_tensor(self.qk_mma.partition_shape_A((rows, plan.padded_hd)), element)
        else:
            self.q = fragments.hoisted(fragments.smem_operand_a(self.qk_mma, cta.q_smem(warpgroup)))
        self.p = cute.make_rmem_tensor_like(self.s, element)
        if config.p_path == "rmem":
            self.p_operand = fragments.as_operand(self.p)
        else:
            self.p_operand = fragments.smem_operand_a(self.pv_mma, cta.p_smem(warpgroup))
        thread_rows = cute.size(by_rows(self.s), mode=[0])
        scale_log2, lazy = cta.params.scaling.scale_log2, config.rescale == "lazy"
        self.softmax = Softmax.create(scale_log2, thread_rows, lazy, plan.spec.dtype, headroom)

    def share(self, work_index: Int32) -> Share:
        return self.cta.shares(self.warpgroup).read(work_index)

    def mask_and_first_row(self, work_index: Int32) -> tuple[Mask, Int32]:
        """A work tile's mask, and this warpgroup's first row as the mask counts it."""
        return self.share(work_index).mask(self.plan), Int32(0)

    def pingpong_wait(self) -> None:
        """Waits for this warpgroup's ping-pong slot, in which it alone issues GEMMs."""
        if self.plan.pingpong:
            cute.arch.barrier(barrier_id=self.plan.pingpong_barrier(self.warpgroup), number_of_threads=2 * WARPGROUP)

    def pingpong_arrive(self) -> None:
        """Hands the ping-pong slot to the next warpgroup."""
        if self.plan.pingpong:
            following = Int32(cutlass.select_(self.warpgroup == self.plan.warpgroups - 1, 0, self.warpgroup + 1))
            cute.arch.barrier_arrive(barrier_id=self.plan.pingpong_barrier(following), number_of_threads=2 * WARPGROUP)

    def pass_pingpong_slot(self) -> None:
        self.pingpong_wait()
        self.pingpong_arrive()

    def pass_stages(self, step: Int32) -> None:
        """Releases a step's K and V unread. They must have arrived, or the releases would count for an earlier step."""
        for pipeline in (self.k_pipeline,) if self.plan.joint_stages else (self.k_pipeline, self.v_pipeline):
            pipeline.consumer_wait(step)
            pipeline.consumer_release(step)

    def wait_for_q(self, work_index: Int32) -> None:
        self.q_pipeline.consumer_wait(work_index)
        if self.config.q_path == "rmem":
            q_smem = self.cta.q_smem(self.warpgroup)[None, None, self.q_pipeline.stage(work_index)]
            fragments.load_operand(self.qk_mma, q_smem, self.q)

    def issue_qk(self, work_index: Int32, step: Int32) -> None:
        q = self.q if self.config.q_path == "rmem" else self.q[None, None, None, self.q_pipeline.stage(work_index)]
        k = self.k[None, None, None, self.k_pipeline.stage(step)]
        fragments.issue_gemm(self.qk_mma, self.s, q, k, accumulate=Boolean(False), depth=self.plan.qk_depth)

    def release_qk_operands(self, work_index: Int32, step: Int32, kv_tile: Int32, first: bool) -> None:
        """Releases K's stage after the QK GEMM, unless it is joint, and Q's buffer once neither Q nor O needs it."""
        if not self.plan.joint_stages:
            self.k_pipeline.consumer_release(step)
        if self.config.o_path != "smem" and self.config.q_path == "smem":
            when(kv_tile == 0, lambda: self.q_pipeline.consumer_release(work_index))
        elif self.config.o_path != "smem" and first:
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
        """Sets the masked scores to -inf. A row's mask is made as bits, which ptxas turns into predicates in bulk."""
        scores = by_rows(self.s)
        columns = cute.size(scores, mode=[1])
        first_column = kv_tile * self.config.tile_n + 2 * fragments.lane_in_row()
        for row in range(self.softmax.rows):
            own_row = first_row + fragments.row_of(row)
            end = fragments.columns_before(mask.key_end(own_row) - first_column)
            for start in range(0, columns, _WORD):
                hidden = bits_from(end - start)
                if self.plan.spec.window:
                    begin = cutlass.min(fragments.columns_before(mask.key_begin(own_row) - first_column), end)
                    # This is hidden | ~from_begin, but ptxas would fold logical operations into the test of each bit.
                    hidden = hidden - bits_from(begin - start) - 1
                for column in range(start, min(start + _WORD, columns)):
                    bit = hidden & Uint32(1 << (column - start))
                    scores[row, column] = Float32(cutlass.select_(bit != 0, -Float32.inf, scores[row, column]))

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

    def finalize_softmax(self, work_index: Int32) -> list[Float32]:
        """Stores a work tile's LSE, and returns the factors that normalize its rows of O."""
        params = self.cta.params
        sink = params.sinks[self.share(work_index).head] if self.plan.spec.sinks else None
        o_scales, lse = self.softmax.finalize(sink)

        def store() -> None:
            share = self.share(work_index)
            epilogue.store_lse(params.lse, share.start, share.end_row, lse)

        when(params.store_lse != 0, store)
        return o_scales

    def normalized_o(self, o_scales: list[Float32]) -> cute.Tensor:
        """The finished O, as wide as in shared memory."""
        scale_rows(by_rows(self.o), o_scales)
        return fragments.padded(self.padded_pv_mma, self.o)

    def store_o(self, work_index: Int32, o_scales: list[Float32]) -> None:
        """Normalizes O and stores it: to global memory, or to a buffer from which a producer warp sends it by TMA."""
        pipeline = self.cta.o_pipeline(self.warpgroup)
        if self.plan.stages_o:  # Waiting after the arithmetic would keep two copies of O, and spill.
            pipeline.consumer_wait(work_index)
        o = self.normalized_o(o_scales)
        if self.config.o_path == "rmem":
            share = self.share(work_index)
            epilogue.store_output(self.cta.params.o_gmem, share.start, share.end_row, o)
            return
        o_smem = self.cta.o_smem(self.warpgroup)[None, None, pipeline.stage(work_index)]
        fragments.store_to_smem(self.padded_pv_mma, fragments.converted(o, o_smem.element_type), o_smem)
        cute.arch.sync_warp()
        pipeline.consumer_release(work_index)
