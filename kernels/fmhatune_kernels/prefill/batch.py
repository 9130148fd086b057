"""The sequences of a launch, be they of equal lengths, packed or cached, and the keys that each work tile needs."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from fmhatune_kernels.device.cache import Sequence, Slot, select
from fmhatune_kernels.device.ptx import ceil_div
from fmhatune_kernels.device.sequences import Coord, Sequences
from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.prefill.dealing import Dealing

PIECE_ROWS = 16  # keys that one TMA copy brings from a page that is smaller than a KV tile


class DenseBatch(NamedTuple):
    """The sequences of a call with no cache, behind the interface of `Cache`. Each index of K's batch is a page."""

    queries: Sequences
    keys: Sequences
    sequences: Int32

    @classmethod
    def of(cls, given: Given) -> "DenseBatch":
        count = given.q.shape[0] if given.starts_q is None else given.starts_q.shape[0] - 1
        queries, keys = Sequences(given.q.shape[1], given.starts_q), Sequences(given.k.shape[1], given.starts_k)
        return cls(queries, keys, Int32(count))

    def sequence(self, index: Int32) -> Sequence:
        """Reads a sequence's lengths. One past the last has no queries."""
        exists, index = index < self.sequences, cutlass.min(index, self.sequences - 1)
        first_row = Coord(Int32(0), Int32(0), index)
        (q_at, q_end), (k_at, k_end) = self.queries.in_tensor(first_row), self.keys.in_tensor(first_row)
        keys = k_end - k_at.row
        return Sequence(index, q_at.batch, q_at.row, select(exists, q_end - q_at.row, 0), keys, keys, k_at.row)

    def slot(self, sequence: Sequence, key: Int32, wanted: Boolean) -> Slot:
        return Slot(select(wanted, sequence.batch, -1), sequence.first_slot + key)

    def has(self, slot: Slot) -> Boolean:
        return slot.page >= 0


class Heads(NamedTuple):
    kv_heads: Int32
    group: Int32  # query heads of each KV head
    by_group: Any  # a divisor for `divmod`

    @classmethod
    def of(cls, given: Given) -> "Heads":
        kv_heads = Int32(given.k.shape[2])
        group = given.q.shape[2] // kv_heads
        return cls(kv_heads, group, cute.FastDivmodDivisor(group))


class Reach(NamedTuple):
    """How far a query sees to each side. A side is None where the kernel has no limit.

    KV tiles start where a window does or, if pages come in pieces, with that piece. `origin_bits` masks the key.
    They never start in an earlier page, which the caller may have freed.
    """

    left: Any
    right: Any
    origin_bits: Any = None

    @classmethod
    def of(cls, dealing: Dealing, given: Given) -> "Reach":
        spec = dealing.spec
        if not spec.window:
            return cls(None, Int32(0) if spec.causal else None)
        in_pieces = (given.paged != 0) & (given.k.shape[1] % PIECE_ROWS == 0) if spec.cache else None  # type: ignore[attr-defined]
        return cls(given.left, given.right, None if in_pieces is None else select(in_pieces, -PIECE_ROWS, -1))


def kv_range(dealing: Dealing, heads: Heads, reach: Reach, sequence: Sequence, tile: Int32) -> tuple[Int32, Int32]:
    """The key at which a work tile's first KV tile starts, and how many KV tiles it needs, which may be none."""
    diagonal = sequence.keys - sequence.queries
    origin, end = Int32(0), sequence.keys
    if reach.left is not None:
        first_token = (tile * dealing.tile_m) // heads.by_group
        origin = cutlass.max(cutlass.min(first_token + diagonal - reach.left, end), 0)
        if reach.origin_bits is not None:
            origin &= reach.origin_bits
    if reach.right is not None:
        last_token = ((tile + 1) * dealing.tile_m - 1) // heads.by_group
        end = cutlass.min(last_token + diagonal + reach.right + 1, end)
    return origin, ceil_div(cutlass.max(end - origin, 0), dealing.tile_n)
