"""The dealer warp, which takes a CTA's work items from the two queues and describes them to the other warps.

Some CTAs start with the short queue and the others with the long one, so that memory and the tensor cores are busy at
the same time. A CTA whose queue is empty goes on with the other.
"""

import cutlass
from cutlass import Int32, cute

from fmhatune_kernels.device.cache import Sequence, select
from fmhatune_kernels.device.ptx import ceil_div, divide
from fmhatune_kernels.device.scheduler import DSL_OPS
from fmhatune_kernels.device.tile_order import kv_heads_in_l2
from fmhatune_kernels.prefill.batch import kv_range
from fmhatune_kernels.prefill.dealing import WORK_WORDS, Dealing
from fmhatune_kernels.prefill.params import Params
from fmhatune_kernels.prefill.table import COUNTERS, LONG, SHORT
from fmhatune_kernels.prefill.work import Work, WorkRing

_SECTION_HEADS = (2, 4, 8, 16, 32)


def _divmod(dividend: Int32, divisor: Int32) -> tuple[Int32, Int32]:
    quotient = divide(dividend, divisor)
    return quotient, dividend - quotient * divisor


def _section_heads(dealing: Dealing, kv_heads: Int32, sequence: Sequence, tiles: Int32) -> Int32:
    """How many KV heads are worked on together: a divisor of their number, whose K and V fit the L2 if they must."""
    spec = dealing.spec
    fitting = kv_heads_in_l2(cutlass.max(sequence.keys, 1), spec.hd, spec.head_size_v, DSL_OPS)
    heads = Int32(1)
    for candidate in _SECTION_HEADS:
        heads = select((fitting >= candidate) & (kv_heads & (candidate - 1) == 0), candidate, heads)
    return select((fitting >= kv_heads) | (tiles == 1), kv_heads, heads)


def _describe(dealing: Dealing, params: Params, queue: Int32, item: Int32) -> Work:
    """A queue's item. In each section of a sequence's heads the last work tiles, the longest, go first."""
    entry, place = params.table.find(queue, item)
    sequence, heads, reach = entry.sequence, params.heads, params.reach
    rows = sequence.queries * heads.group
    tiles = ceil_div(rows, dealing.tile_m)
    section_heads = _section_heads(dealing, heads.kv_heads, sequence, tiles)
    place, head_in_section = _divmod(place, section_heads)
    place, split = _divmod(place, entry.splits)
    section, from_end = _divmod(place, tiles)
    kv_head, tile = section * section_heads + head_in_section, tiles - 1 - from_end

    origin, tile_steps = kv_range(dealing, heads, reach, sequence, tile)
    split_steps = ceil_div(tile_steps, entry.splits)
    skipped = cutlass.min(split * split_steps, tile_steps)
    steps = cutlass.min(split_steps, tile_steps - skipped)
    origin += skipped * dealing.tile_n
    diagonal = sequence.keys - sequence.queries - origin
    return Work(
        kv_tiles=cutlass.max(steps, 1),  # With no key it takes one, fully masked: no special case.
        first_row=tile * dealing.tile_m,
        rows=rows,
        keys=cutlass.max(cutlass.min(sequence.keys - origin, steps * dealing.tile_n), 0),
        end_offset=Int32(0) if reach.right is None else diagonal + reach.right + 1,
        begin_offset=Int32(0) if reach.left is None else diagonal - reach.left,
        origin=origin,
        kv_head=kv_head,
        partial=select(entry.splits > 1, entry.first_partial + (split * heads.kv_heads + kv_head) * rows, -1),
        sequence_index=sequence.index,
        batch=sequence.batch,
        start=sequence.start,
        first_slot=sequence.first_slot,
    )


@cute.jit
def claim_from_counter(params: Params, queue: Int32, taken: Int32) -> Int32:
    """The queue's first item that no CTA has claimed."""
    item = Int32(0)
    if cute.arch.lane_idx() == 0:
        counter = params.table.header.iterator + COUNTERS + queue
        item = Int32(cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu"))
    return cute.arch.shuffle_sync(item, 0)


def claim_in_turn(params: Params, queue: Int32, taken: Int32) -> Int32:
    """An item by a fixed rule. The CTAs' order reverses at each round, and the two queues start from opposite ends."""
    cta = cute.arch.block_idx()[0]
    return taken * params.ctas + select((taken + queue) & 1 == 0, cta, params.ctas - 1 - cta)


def _hand_over(
    ring: WorkRing, params: Params, queue: Int32, item: Int32, index: Int32, load_q: cutlass.Constexpr
) -> None:
    ring.publish(index, _describe(ring.dealing, params, queue, item))
    load_q(index)
    ring.wait_for_request(index)


@cute.jit
def run_dealer(ring: cutlass.Constexpr, params: Params, claim: cutlass.Constexpr, load_q: cutlass.Constexpr) -> Int32:
    """Deals the CTA's items, calls `load_q` with the work index of each, and returns their number.

    `claim` gives the number of the CTA's next item of a queue, of which it has taken so many. That may be past the
    queue's end. It is called only when the last item is near its end, so that a counter serves the CTAs that are free.
    """
    starts_short = cute.arch.block_idx()[0] < params.short_ctas
    index = Int32(0)
    for turn in cutlass.range(2, unroll=1):
        queue = select(starts_short == (turn == 0), SHORT, LONG)
        taken, item, items = Int32(0), Int32(0), params.table.header[queue]
        if items > 0:
            item = claim(params, queue, taken)
        while item < items:
            _hand_over(ring, params, queue, item, index, load_q)
            index, taken = index + 1, taken + 1
            item = claim(params, queue, taken)
    ring.publish(index, Work._make([Int32(0)] * WORK_WORDS))
    return index
