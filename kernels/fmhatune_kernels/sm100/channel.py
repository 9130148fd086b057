"""Channels whose ends are copies, products or warps, in one thread block or across a pair.

Products and tensor-memory accesses are asynchronous. The PTX manual orders them across threads only with a tcgen05
fence on each side of the barrier, so the fences are part of the signals and waits about S, P and O. In a pair, the
first block issues the products: it hears from both blocks, and tells both.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Uint32, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import tcgen05

from fmhatune_kernels.device.channel import bounded_wait
from fmhatune_kernels.sm100.layouts import cta_group

_ARRIVE_AT_LEADER = """{
.reg .b32 remote;
mapa.shared::cluster.u32 remote, $0, 0;
mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [remote];
}"""


def _ptx(text: str, *operands: Any) -> None:
    values = [Int32(operand).ir_value() for operand in operands]
    llvm.inline_asm(None, values, text, "r," * len(values) + "~{memory}", has_side_effects=True)


def fence_before_sync() -> None:
    _ptx("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    _ptx("tcgen05.fence::after_thread_sync;")


def fence_shared_for_products(ctas: int) -> None:
    """Makes this thread's shared-memory stores visible to a product that is issued after its next signal."""
    cute.arch.fence_proxy("async.shared", space="cta")
    if ctas > 1:
        # Signals across a pair are relaxed, since a full release at cluster scope also waits for global memory.
        _ptx("fence.release.sync_restrict::shared::cta.cluster;")


@dataclass(frozen=True)
class Channel:
    """Both ends count the items that have passed; an item's number gives its slot and its phase.

    `ctas` blocks take part. `fenced` says that both ends may work on tensor memory. Before a product, the fence after
    the last wait covers those for Q, K and V too.
    """

    barriers: cute.Pointer
    stages: int
    ctas: int = 1
    fenced: bool = True

    def slot(self, item: Int32) -> Any:
        return Int32(Uint32(item) % self.stages) if self.stages > 1 else 0

    def _lap(self, item: Int32) -> Uint32:
        return (Uint32(item) // self.stages) & 1

    def full(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.slot(item)

    def _empty(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.stages + self.slot(item)

    def initialize(self, fill: int, free: int) -> None:
        """Called by one thread, before the first barrier of the block or pair."""
        for slot in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + slot, fill)
            cute.arch.mbarrier_init(self.barriers + self.stages + slot, free)

    def _wait(self, barrier: cute.Pointer, parity: Uint32, fence: bool = True) -> None:
        bounded_wait(barrier, parity, "cluster" if self.ctas > 1 else "cta")
        if self.fenced and fence:
            fence_after_sync()

    def acquire(self, item: Int32, fence: bool = True) -> None:
        """The producer waits until the item's slot is free. On the first lap it is."""
        self._wait(self._empty(item), self._lap(item) ^ 1, fence)

    def wait(self, item: Int32) -> None:
        """The consumer waits until the item has arrived."""
        self._wait(self.full(item), self._lap(item))

    def drain(self, items: Int32) -> None:
        """The producer waits for its last items to be released, so that no signal reaches a block that has exited."""
        for ahead in range(self.stages):
            self.acquire(items + ahead, fence=False)

    def expect(self, item: Int32, size: int) -> None:
        """The first block's producer announces that each block will copy `size` bytes."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full(item), size * self.ctas)

    def _arrive(self, barrier: cute.Pointer) -> None:
        if self.fenced:
            fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            if self.ctas > 1:
                _ptx(_ARRIVE_AT_LEADER, barrier.toint())
            else:
                cute.arch.mbarrier_arrive(barrier)

    def publish(self, item: Int32) -> None:
        """A warp has written its part of the item."""
        self._arrive(self.full(item))

    def release(self, item: Int32) -> None:
        """A warp has finished with the item's slot."""
        self._arrive(self._empty(item))

    def _commit(self, barrier: cute.Pointer, to_both: bool) -> None:
        with cute.arch.elect_one():
            tcgen05.commit(barrier, 0b11 if to_both and self.ctas > 1 else None, cta_group(self.ctas))

    def publish_when_done(self, item: Int32) -> None:
        """The item is there once the products that this warp has issued are complete."""
        self._commit(self.full(item), True)

    def release_when_done(self, item: Int32, to_both: bool = True) -> None:
        """The item's slot is free once the products that this warp has issued are complete."""
        self._commit(self._empty(item), to_both)
