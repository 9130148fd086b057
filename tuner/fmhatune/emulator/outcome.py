"""What a run tells: the faults that it found, and the work that each warp did."""

from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import NDArray

PerWarp = NDArray[np.int64]
Ranges = NDArray[np.uint64]  # A row for each range of addresses, in rising order: its first, and the one past its last.


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


@dataclass(frozen=True, eq=False)
class Counts:
    """Each field has a row for each CTA, x fastest, and a column for each warp.

    Asynchronous work counts for the warp that issued it. The fields are in the order of `Unit` in native/program.h.
    """

    instructions: PerWarp  # PTX instructions, once for the warp.
    moves: PerWarp  # Those of them that are mov, cvta or ld.param, which ptxas mostly removes.
    mma_flops: PerWarp
    exp: PerWarp  # ex2, once for each thread, as are the next two. A packed instruction counts once.
    special: PerWarp  # The other special functions: rcp, div, lg2, sqrt, rsqrt, tanh, sin and cos.
    arithmetic: PerWarp  # All other arithmetic, logic, comparisons, conversions, shuffles and votes.
    shared_bytes: PerWarp  # Moved by loads, stores, copies and MMAs.
    bank_conflicts: PerWarp  # Extra passes of loads, stores, ldmatrix and stmatrix.
    global_bytes: PerWarp
    tensor_bytes: PerWarp  # Moved by tcgen05.ld and tcgen05.st.

    def totals(self) -> dict[str, int]:
        return {unit.name: int(getattr(self, unit.name).sum()) for unit in fields(self)}


def _no_ranges() -> Ranges:
    return np.zeros((0, 2), np.uint64)


def _united(some: Ranges, more: Ranges) -> Ranges:
    # A range of the union ends wherever as many ranges have ended as have begun.
    firsts, ends = np.sort(np.concatenate([some, more]), axis=0).T
    apart = firsts[1:] > ends[:-1]
    return np.stack([np.append(firsts[:1], firsts[1:][apart]), np.append(ends[:-1][apart], ends[-1:])], axis=1)


@dataclass(frozen=True, eq=False)
class Footprint:
    """The global addresses that one or more launches read, and those that they wrote."""

    read: Ranges = field(default_factory=_no_ranges)
    written: Ranges = field(default_factory=_no_ranges)

    def __or__(self, other: "Footprint") -> "Footprint":
        return Footprint(_united(self.read, other.read), _united(self.written, other.written))


@dataclass(frozen=True, eq=False)
class Outcome:
    findings: list[Finding]
    counts: Counts
    # Of the launch, and of the earlier ones that may still be running when a programmatic launch after it starts.
    unfinished: Footprint = field(default_factory=Footprint)
