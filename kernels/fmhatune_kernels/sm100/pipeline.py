"""Pipelines whose producers and consumers are TMA copies, GEMMs or warps, in one CTA or across a pair.

GEMMs and tensor-memory accesses are asynchronous. The PTX manual orders them across threads only with a tcgen05 fence
on each side of the barrier, so the fences are part of the arrivals and waits for S, P and O. In a pair the leader,
which is the CTA of rank 0, issues the GEMMs: both CTAs arrive at its barriers, and its commits reach both.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Uint32, cute
from cutlass.cute.nvgpu import tcgen05

from fmhatune_kernels.device.pipeline import bounded_wait
from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.sm100.gemm import cta_group

_ARRIVE_AT_LEADER = """{
.reg .b32 remote;
mapa.shared::cluster.u32 remote, $0, 0;
mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [remote];
}"""


def fence_before_sync() -> None:
    ptx("tcgen05.fence::before_thread_sync;", [])


def fence_after_sync() -> None:
    ptx("tcgen05.fence::after_thread_sync;", [])


def fence_smem_for_gemm(ctas: int) -> None:
    """Makes this thread's shared-memory stores visible to a GEMM that is issued after the thread's next arrival."""
    cute.arch.fence_proxy("async.shared", space="cta")
    if ctas > 1:
        # Arrivals across a pair are relaxed, since a full release at cluster scope also waits for global memory.
        ptx("fence.release.sync_restrict::shared::cta.cluster;", [])


@dataclass(frozen=True)
class Pipeline:
    """A ring of stages in shared or tensor memory, in which `ctas` CTAs take part.

    The pipeline holds no state. Each side counts the items that have passed, and an item's number gives its stage and
    its phase. `fenced` says that both sides may work on tensor memory. The pipelines of Q, K and V need no fences of
    their own, since the fence after a GEMM's last wait covers its earlier waits too.

    In a pair, a wait that acquires also empties the L1. A `relaxed` one leaves tensor memory to those fences, and takes
    a fence for shared memory alone if it has no such fences, or if its stages are `in_smem`.
    """

    barriers: cute.Pointer  # the full barriers of all stages, and then the empty ones
    stages: int
    ctas: int = 1
    fenced: bool = True
    relaxed: bool = False
    in_smem: bool = False

    def stage(self, item: Int32) -> Any:
        return Int32(Uint32(item) % self.stages) if self.stages > 1 else 0

    def _phase(self, item: Int32) -> Uint32:
        return (Uint32(item) // self.stages) & 1

    def full_barrier(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.stage(item)

    def _empty_barrier(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.stages + self.stage(item)

    def initialize(self, full_arrivals: int, empty_arrivals: int) -> None:
        """Sets the barriers' arrival counts. One thread calls it, before the cluster first synchronizes."""
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + stage, full_arrivals)
            cute.arch.mbarrier_init(self.barriers + self.stages + stage, empty_arrivals)

    def _wait(self, barrier: cute.Pointer, phase: Uint32, fence: bool | None) -> None:
        if self.ctas > 1 and self.relaxed:
            bounded_wait(barrier, phase, "relaxed.cluster")
            if self.in_smem or not self.fenced:
                ptx("fence.acquire.sync_restrict::shared::cluster.cluster;", [])
        else:
            bounded_wait(barrier, phase, "acquire.cluster" if self.ctas > 1 else "acquire.cta")
        if self.fenced if fence is None else fence:
            fence_after_sync()

    def _arrive_as_warp(self, barrier: cute.Pointer) -> None:
        if self.fenced:
            fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            if self.ctas > 1:
                ptx(_ARRIVE_AT_LEADER, [], Int32(barrier.toint()))
            else:
                cute.arch.mbarrier_arrive(barrier)

    def _arrive_after_gemms(self, barrier: cute.Pointer, in_both_ctas: bool) -> None:
        with cute.arch.elect_one():
            tcgen05.commit(barrier, 0b11 if in_both_ctas and self.ctas > 1 else None, cta_group(self.ctas))

    def producer_acquire(self, item: Int32, fence: bool | None = None) -> None:
        """The producer waits until the item's stage is empty. Every stage starts empty."""
        self._wait(self._empty_barrier(item), self._phase(item) ^ 1, fence)

    def producer_expect_tx(self, item: Int32, size: int) -> None:
        """The leader's load warp announces that each CTA will copy `size` bytes by TMA."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full_barrier(item), size * self.ctas)

    def producer_commit(self, item: Int32) -> None:
        """A producer warp has written its part of the item."""
        self._arrive_as_warp(self.full_barrier(item))

    def producer_commit_after_gemms(self, item: Int32) -> None:
        """The item's stage becomes full when the GEMMs that this warp has issued complete."""
        self._arrive_after_gemms(self.full_barrier(item), in_both_ctas=True)

    def producer_tail(self, items: Int32) -> None:
        """The producer waits for its last items to be released, so that no arrival reaches a CTA that has exited."""
        for ahead in range(self.stages):
            self.producer_acquire(items + ahead, fence=False)

    def consumer_wait(self, item: Int32, fence: bool | None = None) -> None:
        """The consumer waits until the item has arrived."""
        self._wait(self.full_barrier(item), self._phase(item), fence)

    def consumer_release(self, item: Int32) -> None:
        """A consumer warp has finished with the item's stage."""
        self._arrive_as_warp(self._empty_barrier(item))

    def consumer_release_after_gemms(self, item: Int32, in_both_ctas: bool = True) -> None:
        """The item's stage becomes empty when the GEMMs that this warp has issued complete."""
        self._arrive_after_gemms(self._empty_barrier(item), in_both_ctas)
