"""What a run tells: the faults that it found, and the work that each warp did."""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

PerWarp = NDArray[np.int64]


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


@dataclass(frozen=True, eq=False)
class Outcome:
    findings: list[Finding]
    counts: Counts
