"""A KV cache as kernels see it: each sequence's queries and keys, and the slot of each key.

The host cannot check lengths or page numbers without a sync. So lengths are clamped here, and a key whose slot would
lie outside the tensors has none: it is never written, and reads as zeros.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir.dialects import arith

from fmhatune_kernels.declaration import MAX_LENGTH
from fmhatune_kernels.device.ptx import address_of, load_if, prefetch_if, ptx
from fmhatune_kernels.problem import Spec


def select(condition: Boolean, chosen: Any, otherwise: Any) -> Int32:
    return Int32(cutlass.select_(condition, Int32(chosen), Int32(otherwise)))


def clamp(value: Int32, least: Any, most: Any) -> Int32:
    return cutlass.min(cutlass.max(value, least), most)


def is_index(number: Int32, count: Int32) -> Boolean:
    """Whether the number is from 0 up to `count`, in one unsigned comparison. The DSL's `<` would be a signed one."""
    return Boolean(arith.cmpi(arith.CmpIPredicate.ult, number.ir_value(), count.ir_value()))


class Divisor(NamedTuple):
    """A positive number with its 32-bit reciprocal, so that dividing by it takes a multiplication."""

    value: Int32
    reciprocal: Uint32

    @staticmethod
    def of(value: Int32) -> "Divisor":
        return Divisor(Int32(value), Uint32(Int64(2**32 - 1) // Int64(cutlass.max(value, 1))))

    def divmod(self, number: Int32) -> tuple[Int32, Int32]:
        """For a number from 0 to 2^31, where the reciprocal's quotient is at most 1 too small."""
        quotient = ptx("mul.hi.u32 $0, $1, $2;", [Int32], number, self.reciprocal, pure=True)[0]
        remainder = number - quotient * self.value
        short = remainder >= self.value
        return quotient + Int32(short), remainder - select(short, self.value, 0)


class Sequence(NamedTuple):
    """One sequence. Its queries are the rows of Q from [`batch`, `start`] on, and the last one faces the last key."""

    index: Int32
    batch: Int32
    start: Int32
    queries: Int32
    cached: Int32  # keys that were there before the call
    keys: Int32  # with those that the call appends
    first_slot: Int32  # where its keys start, if K is packed end to end and not paged


class Slot(NamedTuple):
    """Where a key lies in the pools. A page that they do not have means that it has no slot."""

    page: Int32
    place: Int32


class Cache(NamedTuple):
    """The arguments of `cache_signature` that say where things are. `cache_of` makes it on the host."""

    k: cute.Tensor
    v: cute.Tensor
    starts_q: cute.Tensor
    starts_k: Any  # None unless K is packed end to end
    lengths: cute.Tensor
    page_table: cute.Tensor
    packed: Int32
    has_lengths: Int32
    paged: Int32
    sequences: Int32
    rows: Int32  # Q's second size
    appended: Int32  # the second size of the new K, or 0
    capacity: Int32  # of a sequence, in keys
    page_size: Divisor

    @property
    def has_device_lengths(self) -> Boolean:
        return (self.packed != 0) | (self.has_lengths != 0)

    def sequence(self, index: Int32, space: str = "global") -> Sequence:
        """Reads a sequence's lengths. One past the last has no queries. `space` is how to load, as PTX spells it."""
        exists = index < self.sequences
        packed = self.packed != 0

        def entry(wanted: Boolean, vector: cute.Tensor, ahead: int, otherwise: Any, most: Int32) -> Int32:
            value = load_if(exists & wanted, space, address_of(vector, index + ahead), Int32(otherwise))[0]
            return clamp(value, 0, most)

        start = entry(packed, self.starts_q, 0, 0, self.rows)
        end = entry(packed, self.starts_q, 1, select(exists, self.rows, 0), self.rows)
        queries = cutlass.max(end - start, 0)
        if self.starts_k is None:
            first_slot, cached = Int32(0), entry(self.has_lengths != 0, self.lengths, 0, self.capacity, self.capacity)
        else:
            first_slot, end_slot = (entry(packed, self.starts_k, ahead, 0, self.capacity) for ahead in (0, 1))
            cached = cutlass.max(end_slot - first_slot, 0)
        appended = select(packed & (self.appended != 0), queries, self.appended)
        return Sequence(index, select(packed, 0, index), start, queries, cached, cached + appended, first_slot)

    def slot(self, sequence: Sequence, key: Int32, wanted: Boolean) -> Slot:
        """Looks a key up, unless it is not `wanted`. Nothing waits for the page table until the page is used."""
        if self.starts_k is not None:
            return Slot(select(wanted, 0, -1), sequence.first_slot + key)
        entry, place = self.page_size.divmod(key)
        inside = wanted & (key < self.capacity)
        address = address_of(self.page_table, sequence.index, entry)
        return Slot(
            load_if(inside & (self.paged != 0), "global.L2::128B", address, select(inside, sequence.index, -1))[0],
            place,
        )

    def prefetch_slot(self, sequence: Sequence, key: Int32, wanted: Boolean) -> None:
        """Asks the L2 for the entry of the page table that a later `slot` will read."""
        if self.starts_k is None:
            address = address_of(self.page_table, sequence.index, self.page_size.divmod(key)[0])
            prefetch_if(wanted & (key < self.capacity) & (self.paged != 0), address)

    def has(self, slot: Slot) -> Boolean:
        return is_index(slot.page, Int32(self.k.shape[0]))


class Scales(NamedTuple):
    """An e4m3 pool's scales: `values`, with one for each head or one for all, or if they are not `given` a `number`."""

    values: cute.Tensor
    given: Int32
    number: Float32

    def of(self, kv_head: Int32) -> Float32:
        address = address_of(self.values, cutlass.min(kv_head, self.values.shape[0] - 1))
        return load_if(self.given != 0, "global", address, self.number)[0]


def scales_of(spec: Spec, given: Any) -> tuple[Any, Any]:
    """The `Scales` of K and of V, or None for a 16-bit cache."""
    if not spec.kv_dtype:
        return None, None
    return (
        Scales(given.k_scale, given.has_k_scale, given.k_scale_number),
        Scales(given.v_scale, given.has_v_scale, given.v_scale_number),
    )


def cache_of(given: Any) -> Cache:
    """The cache of a call, from the entry point's arguments."""
    packed = given.packed if given.starts_k is None else Int32(1)
    page_size = Int32(given.k.shape[1])
    pages = select(given.paged != 0, given.page_table.shape[1], 1)
    return Cache(
        k=given.k,
        v=given.v,
        starts_q=given.starts_q,
        starts_k=given.starts_k,
        lengths=given.lengths,
        page_table=given.page_table,
        packed=packed,
        has_lengths=given.has_lengths,
        paged=given.paged,
        sequences=select(packed != 0, given.starts_q.shape[0] - 1, given.q.shape[0]),
        rows=Int32(given.q.shape[1]),
        appended=select(given.append != 0, given.k_new.shape[1], 0),
        capacity=Int32(cutlass.min(Int64(pages) * Int64(page_size), Int64(MAX_LENGTH))),
        page_size=Divisor.of(page_size),
    )
