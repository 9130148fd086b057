"""WGMMA, and the way it spreads a matrix over a warpgroup's registers.

Of each 64 rows, a warp holds 16 and a thread holds two, 8 rows apart. Four neighbouring lanes share a row, and each
holds two of every 8 columns.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warp, warpgroup

from fmhatune_kernels.sm90.plan import MMA_DEPTH, MMA_ROWS, WARPGROUP

LANES_PER_ROW = 4


def _thread() -> Int32:
    return cute.arch.thread_idx()[0] % WARPGROUP


def row_of(index: int) -> Int32:
    """Where this thread's row number `index` lies among the warpgroup's."""
    return (_thread() >> 5) * 16 + ((_thread() & 31) >> 2) + (index // 2 * MMA_ROWS + index % 2 * 8)


def lane_in_row() -> Int32:
    return _thread() & (LANES_PER_ROW - 1)


def column_of(index: int) -> int:
    """Where a thread's column number `index` lies, counted from its first, which is at 2 * lane_in_row()."""
    return index // 2 * 8 + index % 2


def columns_before(end: Int32) -> Int32:
    """How many of a thread's columns lie before `end`, which is counted as in `column_of`. It may be negative."""
    return (end >> 3) * 2 + cutlass.min(end & 7, 2)


def make_mma(element: Any, n: int, a_path: str, b_major: OperandMajorMode) -> cute.TiledMma:
    source = warpgroup.OperandSource.RMEM if a_path == "rmem" else warpgroup.OperandSource.SMEM
    op = warpgroup.MmaF16BF16Op(element, Float32, (MMA_ROWS, n, 16), source, OperandMajorMode.K, b_major)
    return cute.make_tiled_mma(op)


def accumulator(mma: cute.TiledMma, rows: int, columns: int) -> cute.Tensor:
    return cute.make_rmem_tensor(mma.partition_shape_C((rows, columns)), Float32)


def _mma_tiles_and_size(fragment: cute.Tensor) -> tuple[int, int]:
    """How many MMA tiles of 64 rows an accumulator has, and how many values a thread holds of each."""
    return cute.size(fragment, mode=[1]), cute.size(fragment, mode=[0])


def by_rows(fragment: cute.Tensor) -> cute.Tensor:
    """A view of an accumulator that is indexed by this thread's (row, column)."""
    mma_tiles, size = _mma_tiles_and_size(fragment)
    return cute.make_tensor(
        fragment.iterator, cute.make_layout(((2, mma_tiles), (2, size // 4)), stride=((2, size), (1, 4)))
    )


def as_operand(fragment: cute.Tensor) -> cute.Tensor:
    """A view of an accumulator as the A operand of another GEMM, in which each 16 columns are one step along K."""
    mma_tiles, size = _mma_tiles_and_size(fragment)
    layout = cute.make_layout(((2, 2, 2), mma_tiles, size // 8), stride=((1, 2, 4), size, 8))
    return cute.make_tensor(fragment.iterator, layout)


def smem_operand_a(mma: cute.TiledMma, tiles: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_A(mma.get_slice(0).partition_A(tiles))


def smem_operand_b(mma: cute.TiledMma, tiles: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_B(mma.get_slice(0).partition_B(tiles))


def hoisted(operand: cute.Tensor) -> cute.Tensor:
    """An operand in shared memory whose descriptor is made once. A shuffle keeps the compilers from remaking it."""
    descriptor = tcgen05.smem_descriptor_to_int(operand.iterator)
    low = Int64(Uint32(cute.arch.make_warp_uniform(Int32(descriptor))))
    return cute.make_tensor(tcgen05.int_to_smem_descriptor(descriptor >> 32 << 32 | low), operand.layout)


def issue_gemm(
    mma: cute.TiledMma, out: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: Boolean, depth: int | None = None
) -> None:
    """Issues `out = a b`, or `out += a b`, as one WGMMA group. It runs on until a `wait_group` covers it.

    With a `depth`, only so many columns of `a` are read.
    """
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for k in range(depth // MMA_DEPTH if depth else cute.size(a, mode=[2])):
        atom.set(warpgroup.Field.ACCUMULATE, accumulate if k == 0 else True)
        cute.gemm(atom, out, a[None, None, k], b[None, None, k], out)
    warpgroup.commit_group()


def convert(source: cute.Tensor, target: cute.Tensor) -> None:
    """Rounds a fragment to the target's type, a pair of values with each instruction."""
    target.store(source.load().to(target.element_type))


def load_operand(mma: cute.TiledMma, tile: cute.Tensor, fragment: cute.Tensor) -> None:
    """Loads an A operand from shared memory into registers, by `ldmatrix`."""
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), tile.element_type)
    thread_copy = cute.make_tiled_copy_A(atom, mma).get_slice(_thread())
    cute.copy(atom, thread_copy.partition_S(tile), thread_copy.retile(fragment))


def converted(fragment: cute.Tensor, element: Any) -> cute.Tensor:
    result = cute.make_rmem_tensor_like(fragment, element)
    convert(fragment, result)
    return result


def padded(mma: cute.TiledMma, fragment: cute.Tensor) -> cute.Tensor:
    """A copy of an accumulator, with zeros in the further columns that one of `mma` has."""
    mma_tiles, size = _mma_tiles_and_size(fragment)
    result = accumulator(mma, mma_tiles * MMA_ROWS, mma.op.shape_mnk[1])
    result.fill(0.0)
    for tile in range(mma_tiles):
        for index in range(size):
            result[index, tile, 0] = fragment[index, tile, 0]
    return result


def store_to_smem(mma: cute.TiledMma, fragment: cute.Tensor, tile: cute.Tensor) -> None:
    """Stores a 16-bit accumulator to shared memory by `stmatrix`. WGMMA or TMA may read it after a barrier."""
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(num_matrices=4), tile.element_type)
    thread_copy = cute.make_tiled_copy_C(atom, mma).get_slice(_thread())
    cute.copy(atom, thread_copy.retile(fragment), thread_copy.partition_D(tile))
    cute.arch.fence_proxy("async.shared", space="cta")
