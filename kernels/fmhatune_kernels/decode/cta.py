"""What the warps of a decode CTA share: its work, its shared memory and its pipeline."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from fmhatune_kernels.decode.plan import CHUNK, LINE, Plan
from fmhatune_kernels.decode.work import Params, Work
from fmhatune_kernels.device.pipeline import Pipeline
from fmhatune_kernels.device.ptx import LANES, ptx

_CONSUMER_BARRIER = 1


class GatherPipeline(Pipeline):
    """A pipeline that cp.async fills. A stage is full when the copies of every loading thread have landed."""

    def initialize_for(self, loader_threads: int, consumer_warps: int) -> None:
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + stage, loader_threads)
            cute.arch.mbarrier_init(self.barriers + self.stages + stage, consumer_warps)

    def producer_commit(self, item: Int32) -> None:
        ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [], Int32(self.full_barrier(item).toint()))


@dataclass(frozen=True)
class Cta:
    """The first `warps` warps are the consumers, and the others load. `smem` is the address of the first stage."""

    plan: Plan
    params: Params
    work: Work
    smem: Int32
    pipeline: GatherPipeline

    @staticmethod
    def create(plan: Plan, params: Params) -> "Cta":
        base = cute.arch.get_dyn_smem(cutlass.Int64, alignment=1024)
        pipeline = GatherPipeline(base + plan.barriers_offset // 8, plan.config.stages)
        return Cta(plan, params, Work(plan, params), Int32(base.toint()), pipeline)

    def chunk_address(self, item: Int32, key: Int32, line: int, chunk: Int32) -> Int32:
        """Where a chunk of a line of a key's row lies. The swizzle gives any 8 consecutive keys different banks."""
        stage = self.smem + self.pipeline.stage(item) * self.plan.stage_bytes
        return stage + key * self.plan.row_bytes + (line * LINE + (chunk ^ (key & (LINE - 1)))) * CHUNK

    def sync_consumers(self) -> None:
        cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=LANES * self.plan.config.warps)


def counter() -> cute.Tensor:
    """A register that starts at 0 and keeps its value across run-time loops."""
    register = cute.make_rmem_tensor(1, Int32)
    register[0] = Int32(0)
    return register
