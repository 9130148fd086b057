"""The pipeline from a TMA producer to consumer warps, and the bounded mbarrier wait that every pipeline uses."""

from dataclasses import dataclass

from cutlass import Int32, Uint32, cute

from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.switches import unbounded_waits

# The first attempt is all that a wait costs when the data is there. After it, the wait traps once the upper half of
# the nanosecond timer has ticked twice (4 to 9 s), so that a faulty kernel ends and does not hang the card.
_BOUNDED_WAIT = """{
.reg .pred done, late;
.reg .b32 low, since, now;
.reg .b64 timer;
mbarrier.try_wait.parity.ORDER.shared::cta.b64 done, [$0], $1;
@done bra READY;
mov.u64 timer, %globaltimer;
mov.b64 {low, since}, timer;
AGAIN:
mbarrier.try_wait.parity.ORDER.shared::cta.b64 done, [$0], $1;
@done bra READY;
mov.u64 timer, %globaltimer;
mov.b64 {low, now}, timer;
sub.u32 now, now, since;
setp.ge.s32 late, now, 2;
@late trap;
bra AGAIN;
READY:
}"""
_UNBOUNDED_WAIT = """{
.reg .pred done;
AGAIN:
mbarrier.try_wait.parity.ORDER.shared::cta.b64 done, [$0], $1;
@!done bra AGAIN;
}"""


def bounded_wait(barrier: cute.Pointer, phase: Uint32, order: str = "acquire.cta") -> None:
    """Waits until the mbarrier has completed the phase of this parity, and traps if that takes seconds."""
    text = _UNBOUNDED_WAIT if unbounded_waits() else _BOUNDED_WAIT
    ptx(text.replace("ORDER", order), [], Int32(barrier.toint()), Int32(phase))


@dataclass(frozen=True)
class Pipeline:
    """A ring of shared-memory stages that TMA fills and consumer warps read.

    The pipeline holds no state. Each side counts the items that have passed, and an item's number gives its stage and
    its phase. With multicast the `ctas` CTAs of a cluster fill one another's stages, so a stage is empty only once
    the consumers of all of them have released it.
    """

    barriers: cute.Pointer  # the full barriers of all stages, and then the empty ones
    stages: int
    ctas: int = 1

    def stage(self, item: Int32) -> Int32:
        return Int32(Uint32(item) % self.stages)

    def _phase(self, item: Int32) -> Uint32:
        return (Uint32(item) // self.stages) & 1

    def full_barrier(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.stage(item)

    def _empty_barrier(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.stages + self.stage(item)

    def initialize(self, consumer_warps: int) -> None:
        """Sets the barriers' arrival counts. One thread calls it, before the CTA first synchronizes."""
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + stage, 1)
            cute.arch.mbarrier_init(self.barriers + self.stages + stage, consumer_warps * self.ctas)

    def producer_acquire(self, item: Int32) -> None:
        """The producer waits until the item's stage is empty. Every stage starts empty."""
        bounded_wait(self._empty_barrier(item), self._phase(item) ^ 1)

    def producer_expect_tx(self, item: Int32, size: int) -> cute.Pointer:
        """The producer announces `size` bytes, and gets the barrier on which its TMA copies must count them."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full_barrier(item), size)
        return self.full_barrier(item)

    def producer_add_tx(self, item: Int32, size: int) -> None:
        """The producer announces `size` bytes, but leaves its arrival at the full barrier to a later call."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_expect_tx(self.full_barrier(item), size)

    def producer_commit(self, item: Int32) -> None:
        """The producer arrives at the full barrier, and announces no further bytes."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full_barrier(item))

    def producer_tail(self, items: Int32) -> None:
        """The producer waits for its last items to be released, so that no arrival reaches a CTA that has exited."""
        for ahead in range(self.stages):
            self.producer_acquire(items + ahead)

    def consumer_wait(self, item: Int32) -> None:
        """A consumer waits until the item has arrived."""
        bounded_wait(self.full_barrier(item), self._phase(item))

    def consumer_release(self, item: Int32) -> None:
        """A consumer warp tells every producer in the cluster that it has finished with the item's stage."""
        with cute.arch.elect_one():
            for rank in range(self.ctas) if self.ctas > 1 else [None]:
                cute.arch.mbarrier_arrive(self._empty_barrier(item), rank)
