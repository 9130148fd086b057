"""The loading warps. They gather keys and values row by row with cp.async, so a page may have any size.

Each lane finds the addresses of one key. Then the warp copies four rows at a time, eight lanes to a line, which get
the row's addresses by shuffles. A key that the split does not have, or that has no slot, is filled with zeros and not
read, so what lies in unused slots never reaches a GEMM.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from fmhatune_kernels.decode.cta import Cta, counter
from fmhatune_kernels.decode.plan import CHUNK, LINE
from fmhatune_kernels.decode.work import Split
from fmhatune_kernels.device.branches import for_each
from fmhatune_kernels.device.cache import Slot
from fmhatune_kernels.device.ptx import LANES, address_of, ptx, wait_for_earlier_launches

_COPY = "{ .reg .pred skip; setp.eq.b32 skip, $2, 0; cp.async.cg.shared.global.L2::128B [$0], [$1], 16, skip; }"
_ROWS_AT_ONCE = LANES // LINE
_PREFETCH_STEPS = 4  # While K and V stream, a miss in the page table takes longer than a step.


class _Rows(NamedTuple):
    """The addresses of this lane's key and value, and a bit for each lane whose key exists."""

    k: Int64
    v: Int64
    existing: Int32

    @staticmethod
    def of(cta: Cta, slot: Slot) -> "_Rows":
        cache = cta.params.cache
        k, v = (address_of(pool, *slot, cta.work.kv_head) for pool in (cache.k, cache.v))
        return _Rows(k, v, Int32(cute.arch.vote_ballot_sync(cache.has(slot))))


def _copy_rows(cta: Cta, item: Int32, rows: _Rows, first_key: Int32, first_lane: int) -> None:
    """Starts the copies of the four rows that the lanes from `first_lane` have found."""
    plan, lane = cta.plan, cute.arch.lane_idx()
    row, lane_chunk = lane >> 3, lane & (LINE - 1)
    exists = ((rows.existing >> row) & (1 << first_lane)) != 0
    k, v = (Int64(cute.arch.shuffle_sync(each, first_lane + row)) + Int64(lane_chunk * CHUNK) for each in rows[:2])
    k_end = plan.spec.hd // plan.chunk_elements
    v_end = plan.k_chunks + plan.spec.head_size_v // plan.chunk_elements
    for line in range(plan.lines):
        first = line * LINE

        def below(end: int, first: int = first) -> Boolean:
            return Boolean(end > first) if end <= first or end >= first + LINE else lane_chunk < end - first

        in_k = below(plan.k_chunks)
        source = Int64(cutlass.select_(in_k, k + first * CHUNK, v + (first - plan.k_chunks) * CHUNK))
        filled = exists & (below(k_end) | (~in_k & below(v_end)))
        ptx(_COPY, [], cta.chunk_address(item, first_key + first_lane + row, line, lane_chunk), source, Int32(filled))


def run_loader(cta: Cta, warp: Int32) -> None:
    """`warp` counts among the loading warps, each of which takes a run of every KV tile's keys."""
    config, cache, lane = cta.plan.config, cta.params.cache, cute.arch.lane_idx()
    warp_keys = config.tile_n // config.loaders
    lanes_used = min(warp_keys, LANES)
    first_keys = [warp * warp_keys + first for first in range(0, warp_keys, LANES)]
    items, slots = counter(), cute.make_rmem_tensor((len(Slot._fields), len(first_keys)), Int32)

    def load_split(split: Split) -> None:
        def look_up(step: Int32) -> None:
            for number, first_key in enumerate(first_keys):
                key = split.first_key + step * config.tile_n + first_key + (lane & (lanes_used - 1))
                slots[0, number], slots[1, number] = cache.slot(split.sequence, key, key < split.end_key)
                later = key + _PREFETCH_STEPS * config.tile_n
                cache.prefetch_slot(split.sequence, later, later < split.end_key)

        def load_tile(step: Int32) -> None:
            found = [_Rows.of(cta, Slot(slots[0, number], slots[1, number])) for number in range(len(first_keys))]
            cta.pipeline.producer_acquire(items[0])
            for rows, first_key in zip(found, first_keys, strict=True):
                for first_lane in range(0, lanes_used, _ROWS_AT_ONCE):
                    _copy_rows(cta, items[0], rows, first_key, first_lane)
            cta.pipeline.producer_commit(items[0])
            items[0] += 1
            look_up(step + 1)

        wait_for_earlier_launches()
        look_up(Int32(0))
        for_each(0, cta.work.steps(split), load_tile)

    cta.work.for_each_split(load_split)
    ptx("cp.async.wait_all;", [])
