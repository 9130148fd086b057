"""Named regions of shared or tensor memory, and the check that they fit and do not overlap."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from fmhatune_kernels.family import Illegal


class Region(NamedTuple):
    """A region of `copies` buffers, each of `size` bytes or columns, that start `pitch` apart."""

    name: str
    start: int
    size: int
    copies: int
    pitch: int

    @property
    def end(self) -> int:
        return self.start + self.copies * self.pitch


def pack(needs: Iterable[tuple[str, int, int]]) -> tuple[Region, ...]:
    """Lays regions end to end, each given as (name, size, copies)."""
    regions, start = [], 0
    for name, size, copies in needs:
        regions.append(Region(name, start, size, copies, size))
        start += size * copies
    return tuple(regions)


def check(memory: str, unit: str, regions: Sequence[Region], capacity: int) -> None:
    """Raises `Illegal` if two regions overlap, or if the last ends past the memory's `capacity`."""
    used = sorted((region for region in regions if region.copies), key=lambda region: region.start)
    for left, right in pairwise(used):
        if left.end > right.start:
            raise Illegal(
                f"{memory}: two buffers overlap",
                f"{left.name} ends at {left.end}, {right.name} starts at {right.start}",
            )
    if used[-1].end > capacity:
        raise Illegal(f"{memory}: the buffers do not fit", f"needs {used[-1].end} of {capacity} {unit}")
