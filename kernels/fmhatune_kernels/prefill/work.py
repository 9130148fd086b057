"""A CTA's work items, which its dealer warp describes in a ring in shared memory, for all the other warps to read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from fmhatune_kernels.device.cache import Sequence
from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.pipeline import Pipeline, bounded_wait
from fmhatune_kernels.prefill.dealing import WORK_SLOTS, WORK_WORDS, Dealing


class Work(NamedTuple):
    """One work item. After a CTA's last comes one with no rows and no KV tiles."""

    kv_tiles: Int32
    first_row: Int32
    rows: Int32  # of the whole sequence
    keys: Int32  # from the origin to the end of the split
    end_offset: Int32  # as in `Mask`, from a row's token
    begin_offset: Int32
    origin: Int32  # the key at which its first KV tile starts
    kv_head: Int32
    partial: Int32  # the row of the workspace for the sequence's row 0, or -1 if it is not split
    sequence_index: Int32  # This field and the rest are those of its `Sequence`.
    batch: Int32
    start: Int32
    first_slot: Int32

    @property
    def sequence(self) -> Sequence:
        """Where its sequence lies. The lengths are left out."""
        return Sequence(self.sequence_index, self.batch, self.start, None, None, None, self.first_slot)


@dataclass(frozen=True)
class PackedMask(Mask):
    """The mask of a work item, whose rows are the heads of one token after another."""

    by_group: Any
    steps: Int32

    def key_begin(self, row: Int32) -> Int32:
        return super().key_begin(row // self.by_group)

    def key_end(self, row: Int32) -> Int32:
        return super().key_end(row // self.by_group)

    @property
    def kv_tiles(self) -> Int32:
        return self.steps


@dataclass(frozen=True)
class WorkRing:
    """The ring at `start`. Items are counted by their work index.

    A warp reads an item's fields again wherever it needs them, which spares registers, and so releases it last of all.
    """

    dealing: Dealing
    start: cute.Pointer

    @property
    def _pipeline(self) -> Pipeline:
        return Pipeline(cute.recast_ptr(self.start, dtype=Int64), WORK_SLOTS)

    @property
    def _request_barrier(self) -> cute.Pointer:
        return self._pipeline.barriers + 2 * WORK_SLOTS

    def _slot(self, index: Int32) -> cute.Tensor:
        slots = cute.recast_ptr(self._request_barrier + 2, dtype=Int32)
        return cute.make_tensor(slots + self._pipeline.stage(index) * WORK_WORDS, WORK_WORDS)

    def initialize(self, reading_warps: int) -> None:
        self._pipeline.initialize(reading_warps)
        cute.arch.mbarrier_init(self._request_barrier, 1)

    def publish(self, index: Int32, work: Work) -> None:
        self._pipeline.producer_acquire(index)
        with cute.arch.elect_one():
            slot = self._slot(index)
            for word, value in enumerate(work):
                slot[word] = Int32(value)
            cute.arch.mbarrier_arrive(self._pipeline.full_barrier(index))
        cute.arch.sync_warp()

    def request_next(self) -> None:
        """Tells the dealer that the present item is near its end. One warp calls it, once for each item."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self._request_barrier)

    def wait_for_request(self, index: Int32) -> None:
        bounded_wait(self._request_barrier, Uint32(index) & 1)

    def wait(self, index: Int32) -> Int32:
        """Waits for an item, and gives its number of KV tiles, which is 0 after the last."""
        self._pipeline.consumer_wait(index)
        return cute.arch.make_warp_uniform(self.read(index).kv_tiles)

    def read(self, index: Int32) -> Work:
        """The item. Only the fields that are then used are loaded."""
        slot = self._slot(index)
        return Work._make(slot[word] for word in range(WORK_WORDS))

    def release(self, index: Int32) -> None:
        cute.arch.sync_warp()
        self._pipeline.consumer_release(index)

    def first_row(self, index: Int32) -> Int32:
        return cute.arch.make_warp_uniform(self.read(index).first_row)

    def has_row(self, index: Int32, row: Any) -> Boolean:
        """Whether this `row` of the work tile is one of the sequence's."""
        work = self.read(index)
        return row < cute.arch.make_warp_uniform(work.rows - work.first_row)

    def mask(self, index: Int32, by_group: Any) -> PackedMask:
        """The item's mask. Its numbers bound loops, whose counters ptxas then keeps in the warp's shared registers."""
        spec, work, uniform = self.dealing.spec, self.read(index), cute.arch.make_warp_uniform
        return PackedMask(
            last_row=work.first_row + self.dealing.tile_m - 1,
            origin=work.origin,
            keys=uniform(work.keys),
            begin_offset=uniform(work.begin_offset) if spec.window else None,
            end_offset=uniform(work.end_offset) if spec.window or spec.causal else None,
            tile_n=self.dealing.tile_n,
            by_group=by_group,
            steps=uniform(work.kv_tiles),
        )


def _take(ring: WorkRing, action: Any, index: Int32, kv_tiles: Int32, first_step: Int32) -> Int32:
    action(index, kv_tiles, first_step)
    ring.release(index)
    return ring.wait(index + 1)


@cute.jit
def for_each_item(ring: cutlass.Constexpr, action: cutlass.Constexpr) -> tuple[Int32, Int32]:
    """Calls `action` with each item's work index, KV tiles and first step. Returns the counts of items and steps."""
    index = steps = Int32(0)
    kv_tiles = ring.wait(index)
    while kv_tiles > 0:
        following = _take(ring, action, index, kv_tiles, steps)
        index, steps, kv_tiles = index + 1, steps + kv_tiles, following
    return index, steps
