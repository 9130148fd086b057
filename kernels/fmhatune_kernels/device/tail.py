"""The last block of values of a packed sequence. It runs on into the next, and a weight of 0 times a NaN is NaN."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, cute

from fmhatune_kernels.device.channel import bounded_wait
from fmhatune_kernels.device.vectors import VECTOR, copy_vector

_LANES = 32


def _store_zeros(matrix: cute.Tensor, vector: Int32) -> None:
    vectors = cute.size(matrix, mode=[1]) // VECTOR
    row, column = Int32(Uint32(vector) // vectors), Int32(Uint32(vector) % vectors)
    zeros = cute.make_rmem_tensor(VECTOR, matrix.element_type)
    zeros.fill(0)
    copy_vector(zeros, cute.local_tile(matrix[row, None], (VECTOR,), (column,)))


@cute.jit
def _zero_from(matrix: cute.Tensor, row: Int32) -> None:
    first = row * (cute.size(matrix, mode=[1]) // VECTOR) + cute.arch.lane_idx()
    for vector in cutlass.range(first, cute.size(matrix) // VECTOR, _LANES, unroll=1):
        _store_zeros(matrix, vector)


@dataclass(frozen=True)
class Trimmer:
    """The loading warp's own mbarrier, and how often it has been used."""

    barrier: cute.Pointer
    uses: cute.Tensor

    @classmethod
    def create(cls, barrier: cute.Pointer) -> "Trimmer":
        """The barrier has been initialized for one arrival."""
        trimmer = cls(barrier, cute.make_rmem_tensor(1, Int32))
        trimmer.uses.fill(0)
        return trimmer

    def load(self, copy: Callable[[cute.Pointer], None], matrix: cute.Tensor, rows: Int32, full: cute.Pointer) -> None:
        """Has `copy` fill the matrix, zeroes all but its first `rows`, and only then arrives at `full`."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, cute.size(matrix) * matrix.element_type.width // 8)
        copy(self.barrier)
        bounded_wait(self.barrier, Uint32(self.uses[0]) & 1)
        self.uses[0] = self.uses[0] + 1
        _zero_from(matrix, rows)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(full)
