"""A ring of buffers between warp roles, guarded by a full and an empty mbarrier for each slot."""

from dataclasses import dataclass

from cutlass import Int32, Uint32, cute
from cutlass._mlir.dialects import llvm

# The first attempt is all that a wait costs when the data is there. After it, the wait traps once the upper half of
# the nanosecond timer has ticked twice (4 to 9 s), so that a faulty kernel ends and does not hang the card.
_BOUNDED_WAIT = """{
.reg .pred done, late;
.reg .b32 low, since, now;
.reg .b64 timer;
mbarrier.try_wait.parity.acquire.SCOPE.shared::cta.b64 done, [$0], $1;
@done bra READY;
mov.u64 timer, %globaltimer;
mov.b64 {low, since}, timer;
AGAIN:
mbarrier.try_wait.parity.acquire.SCOPE.shared::cta.b64 done, [$0], $1;
@done bra READY;
mov.u64 timer, %globaltimer;
mov.b64 {low, now}, timer;
sub.u32 now, now, since;
setp.ge.s32 late, now, 2;
@late trap;
bra AGAIN;
READY:
}"""


def bounded_wait(barrier: cute.Pointer, parity: Uint32, scope: str = "cta") -> None:
    operands = [Int32(barrier.toint()).ir_value(), Int32(parity).ir_value()]
    llvm.inline_asm(None, operands, _BOUNDED_WAIT.replace("SCOPE", scope), "r,r,~{memory}", has_side_effects=True)


@dataclass(frozen=True)
class Channel:
    """Both ends count the items that have passed; an item's number gives its slot and its phase.

    The `ctas` blocks of a cluster fill one another's slots, so a slot is free once all of them have released it.
    """

    barriers: cute.Pointer
    stages: int
    ctas: int = 1

    def slot(self, item: Int32) -> Int32:
        return Int32(Uint32(item) % self.stages)

    def _lap(self, item: Int32) -> Uint32:
        return (Uint32(item) // self.stages) & 1

    def full(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.slot(item)

    def _empty(self, item: Int32) -> cute.Pointer:
        return self.barriers + self.stages + self.slot(item)

    def initialize(self, consumer_warps: int) -> None:
        """Called by one thread, before the block's first barrier."""
        for slot in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + slot, 1)
            cute.arch.mbarrier_init(self.barriers + self.stages + slot, consumer_warps * self.ctas)

    def acquire(self, item: Int32) -> None:
        """The producer waits until the item's slot is free. On the first lap it is."""
        bounded_wait(self._empty(item), self._lap(item) ^ 1)

    def drain(self, items: Int32) -> None:
        """The producer waits for its last items to be released, so that no signal reaches a block that has exited."""
        for ahead in range(self.stages):
            self.acquire(items + ahead)

    def expect(self, item: Int32, size: int) -> cute.Pointer:
        """The producer announces `size` bytes, and gets the barrier on which its copies must count them."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full(item), size)
        return self.full(item)

    def wait(self, item: Int32) -> None:
        """A consumer waits until the item has arrived."""
        bounded_wait(self.full(item), self._lap(item))

    def release(self, item: Int32) -> None:
        """A consumer warp has finished with the item's slot."""
        with cute.arch.elect_one():
            for rank in range(self.ctas) if self.ctas > 1 else [None]:
                cute.arch.mbarrier_arrive(self._empty(item), rank)
