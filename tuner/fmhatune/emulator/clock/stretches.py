"""Cuts a warp's records into stretches, each of which ends with a wait."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.clock.landmarks import ends_stretch
from fmhatune.emulator.clock.matching import Stretch
from fmhatune.emulator.trace import RecordKind

# A loop with no wait in it is cut after so many rounds, into stretches that are alike and are matched only once.
_MOST_ROUNDS = 32


class History(NamedTuple):
    """What one warp did. `signals` are the records of its events, each followed by the phases it signals and awaits."""

    stretches: list[Stretch]
    signals: NDArray[np.void]
    cut_short: bool


def _loop_cuts(path: NDArray[np.uint32], start: int, end: int) -> list[int]:
    if end - start <= _MOST_ROUNDS:
        return []
    part = path[start:end]
    visits = np.flatnonzero(part == np.bincount(part[part & 1 == 0], minlength=1).argmax())
    cuts: list[int] = (start + visits[_MOST_ROUNDS::_MOST_ROUNDS]).tolist()
    return cuts


class Cutter:
    def __init__(self, flow: Flow) -> None:
        self._waits = np.array([ends_stretch(instruction.opcode) for instruction in flow.code])
        self._block_of = np.repeat(np.arange(len(flow.blocks)), [len(block) for block in flow.blocks])
        self._known: dict[tuple[bytes, bool], list[Stretch]] = {}

    def _without_repeats(self, records: NDArray[np.void]) -> NDArray[np.void]:
        """Diverged lanes may run the same code in the emulator one after the other, where the GPU joins them first.

        So lanes that have parted from lane 0 count only in blocks that it never runs.
        """
        with_first_lane = records["lanes"] & 1 == 1
        if with_first_lane.all():
            return records
        kinds, subjects = records["kind"], records["subject"]
        is_block, is_event = kinds == RecordKind.BLOCK, kinds == RecordKind.EVENT
        blocks = np.where(is_event, self._block_of[subjects * is_event], subjects)
        heads = np.maximum.accumulate(np.where(is_block | is_event, np.arange(len(records)), 0))
        return records.compress(with_first_lane | ~np.isin(blocks[heads], subjects[is_block & with_first_lane]))

    def _cut(self, path: NDArray[np.uint32], cut_short: bool) -> list[Stretch]:
        """`path` has twice the number of each block, and one more than twice the place of each event."""
        is_wait = (path & 1 == 1) & self._waits[path >> 1]
        waits = (np.flatnonzero(is_wait) + 1).tolist()
        items: list[int] = path.tolist()
        distinct: dict[tuple[tuple[int, ...], bool], Stretch] = {}
        stretches = []
        for start, end in pairwise([0, *waits, len(items)]):
            for first, last in pairwise([start, *_loop_cuts(path, start, end), end] if start < end else []):
                part = tuple(items[first:last])
                is_open = last < end or (cut_short and end == len(items))
                if (part, is_open) not in distinct:
                    blocks = tuple(item >> 1 for item in part if not item & 1)
                    distinct[part, is_open] = Stretch(blocks, tuple(item >> 1 for item in part if item & 1), is_open)
                stretches.append(distinct[part, is_open])
        return stretches

    def history(self, records: NDArray[np.void]) -> History:
        """Warps that took the same path get the same list of stretches."""
        cut_short = RecordKind.CUT in records["kind"][-1:]
        records = self._without_repeats(records[: len(records) - cut_short])
        steps = records[records["kind"] <= RecordKind.EVENT]
        path = steps["subject"] * 2 + steps["kind"]
        key = (path.tobytes(), cut_short)
        if key not in self._known:
            self._known[key] = self._cut(path, cut_short)
        return History(self._known[key], records[records["kind"] != RecordKind.BLOCK], cut_short)
