"""The plan of a launch, as the planner leaves it in the workspace: a header, and an entry for each sequence."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from fmhatune_kernels.device.cache import Sequence
from fmhatune_kernels.device.ptx import LANES, ceil_div
from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.prefill.dealing import ENTRY_WORDS

# What is numbered through the sequences: the items of the two queues, and the rows that the combine launch joins.
SHORT, LONG, COMBINED = range(3)
# The header has the total of each of those, then the number of entries, and then each queue's counter.
ENTRIES, COUNTERS = 3, 4


class Entry(NamedTuple):
    """A sequence that has queries. Its first three fields are its first numbers of `SHORT`, `LONG` and `COMBINED`."""

    first_short: Int32
    first_long: Int32
    first_combined: Int32
    first_partial: Int32  # its first row in the workspace, where it has (split, KV head, row)
    splits: Int32
    sequence: Sequence


class Table(NamedTuple):
    header: cute.Tensor
    entries: cute.Tensor  # (entry, word)

    @classmethod
    def of(cls, given: Given) -> "Table":
        capacity = cute.size(given.plan_entries) // ENTRY_WORDS  # type: ignore[attr-defined]
        layout = cute.make_layout((capacity, ENTRY_WORDS), stride=(ENTRY_WORDS, 1))
        return cls(given.plan_header, cute.make_tensor(given.plan_entries.iterator, layout))  # type: ignore[attr-defined]

    def write(self, index: Int32, entry: Entry) -> None:
        for word, value in enumerate((*entry[:-1], *entry.sequence)):
            self.entries[index, word] = Int32(value)

    def find(self, kind: Int32 | int, number: Int32) -> tuple[Entry, Int32]:
        """The entry that has a `number` of this `kind`, and the number's place within it. A whole warp calls it."""
        index = _search(self, kind, number)
        words = [self.entries[index, word] for word in range(ENTRY_WORDS)]
        own = len(Entry._fields) - 1
        return Entry._make((*words[:own], Sequence._make(words[own:]))), number - self.entries[index, kind]


@cute.jit
def _search(table: Table, kind: Int32, number: Int32) -> Int32:
    """The last entry whose first number is not past `number`. Each lane tries one entry in each round."""
    low, width = Int32(0), table.header[ENTRIES]
    while width > 1:
        stride = ceil_div(width, LANES)
        ahead = cute.arch.lane_idx() * stride
        begun = table.entries[low + cutlass.min(ahead, width - 1), kind] <= number
        skipped = (Int32(cute.arch.popc(cute.arch.vote_ballot_sync(begun & (ahead < width)))) - 1) * stride
        low, width = low + skipped, cutlass.min(stride, width - skipped)
    return low
