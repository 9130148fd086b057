"""Loads the last tile of V of a packed sequence.

That tile runs on into the next sequence. P is 0 there, but 0 times a NaN is NaN, so a NaN in one sequence would
spoil its neighbour. The load warp therefore zeroes those rows in shared memory before the PV GEMM may read them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, cute

from fmhatune_kernels.device.pipeline import bounded_wait
from fmhatune_kernels.device.vectors import VECTOR, copy_vector

_LANES = 32


def _zero_vector(matrix: cute.Tensor, vector: Int32) -> None:
    vectors_per_row = cute.size(matrix, mode=[1]) // VECTOR
    row = Int32(Uint32(vector) // vectors_per_row)
    column = Int32(Uint32(vector) % vectors_per_row)
    zeros = cute.make_rmem_tensor(VECTOR, matrix.element_type)
    zeros.fill(0)
    copy_vector(zeros, cute.local_tile(matrix[row, None], (VECTOR,), (column,)))


@cute.jit
def _zero_rows_from(matrix: cute.Tensor, row: Int32) -> None:
    first = row * (cute.size(matrix, mode=[1]) // VECTOR) + cute.arch.lane_idx()
    for vector in cutlass.range(first, cute.size(matrix) // VECTOR, _LANES, unroll=1):
        _zero_vector(matrix, vector)


@dataclass(frozen=True)
class VTailLoader:
    """The mbarrier on which the load warp waits for its own TMA copy, and the count that gives its phase."""

    barrier: cute.Pointer
    uses: cute.Tensor

    @classmethod
    def create(cls, barrier: cute.Pointer) -> "VTailLoader":
        """A loader on an mbarrier that has been initialized for one arrival."""
        loader = cls(barrier, cute.make_rmem_tensor(1, Int32))
        loader.uses.fill(0)
        return loader

    def load(
        self, copy: Callable[[cute.Pointer], None], v: cute.Tensor, valid_rows: Int32, full_barrier: cute.Pointer
    ) -> None:
        """Has `copy` fill the tile `v`, zeroes all but its first `valid_rows`, and then arrives at `full_barrier`."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, cute.size(v) * v.element_type.width // 8)
        copy(self.barrier)
        bounded_wait(self.barrier, Uint32(self.uses[0]) & 1)
        self.uses[0] = self.uses[0] + 1
        _zero_rows_from(v, valid_rows)
        # The tensor cores read shared memory through the async proxy, which does not see plain stores without a fence.
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(full_barrier)
