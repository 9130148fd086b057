"""The loading warps. They gather keys and values row by row with cp.async, so a page may have any size.

Eight lanes copy one line of a row. A key that a split does not have, or that has no slot, is filled with zeros and not
read, so what lies in unused slots never reaches a GEMM.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from fmhatune_kernels.decode.cta import Cta, counter
from fmhatune_kernels.decode.plan import CHUNK, LINE
from fmhatune_kernels.decode.work import Split
from fmhatune_kernels.device.branches import for_each
from fmhatune_kernels.device.cache import Slot, select
from fmhatune_kernels.device.ptx import LANES, address_of, ptx, wait_for_earlier_launches

_COPY = "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;"


def _copy_row(cta: Cta, item: Int32, key: Int32, lane_chunk: Int32, slot: Slot) -> None:
    """Starts this thread's copies of one key and its value, a chunk from each line."""
    plan, cache = cta.plan, cta.params.cache
    exists = cache.has(slot)
    at = (select(exists, slot.page, 0), select(exists, slot.place, 0), cta.work.kv_head)
    k_row, v_row = (address_of(pool, *at) + Int64(lane_chunk * CHUNK) for pool in (cache.k, cache.v))
    k_end = plan.spec.hd // plan.chunk_elements
    v_end = plan.k_chunks + plan.spec.head_size_v // plan.chunk_elements
    for line in range(plan.lines):
        first = line * LINE

        def below(end: int, first: int = first) -> Boolean:
            return Boolean(end > first) if end <= first or end >= first + LINE else lane_chunk < end - first

        in_k = below(plan.k_chunks)
        source = Int64(cutlass.select_(in_k, k_row + first * CHUNK, v_row + (first - plan.k_chunks) * CHUNK))
        filled = exists & (below(k_end) | (~in_k & below(v_end)))
        ptx(_COPY, [], cta.chunk_address(item, key, line, lane_chunk), source, select(filled, CHUNK, 0))


def run_loader(cta: Cta, thread: Int32) -> None:
    """`thread` counts among the loading threads."""
    config = cta.plan.config
    at_once = LANES * config.loaders // LINE
    keys = [first + (thread >> 3) for first in range(0, config.tile_n, at_once)]
    items, slots = counter(), cute.make_rmem_tensor((len(Slot._fields), len(keys)), Int32)

    def load_split(split: Split) -> None:
        def look_up(step: Int32) -> None:
            for number, in_tile in enumerate(keys):
                key = split.first_key + step * config.tile_n + in_tile
                slots[0, number], slots[1, number] = cta.params.cache.slot(split.sequence, key, key < split.end_key)

        def load_tile(step: Int32) -> None:
            cta.pipeline.producer_acquire(items[0])
            for number, in_tile in enumerate(keys):
                _copy_row(cta, items[0], in_tile, thread & (LINE - 1), Slot(slots[0, number], slots[1, number]))
            cta.pipeline.producer_commit(items[0])
            items[0] += 1
            look_up(step + 1)  # The page table's answer arrives while the next stage is still in use.

        wait_for_earlier_launches()
        look_up(Int32(0))
        for_each(0, cta.work.steps(split), load_tile)

    cta.work.for_each_split(load_split)
    ptx("cp.async.wait_all;", [])
