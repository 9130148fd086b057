"""Copies a chunk of a thread's own row of a 128-row matrix between registers and tensor or shared memory."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import tcgen05

from fmhatune_kernels.device.vectors import VECTOR, copy_vector
from fmhatune_kernels.sm100.plan import ROWS, WARP


def tmem_copy(op: Any, matrix: cute.Tensor, width: int) -> cute.TiledCopy:
    """A warpgroup's copy of `width` columns, by `tcgen05.Ld32x32bOp` or `St32x32bOp`."""
    atom = cute.make_copy_atom(op(tcgen05.Repetition(width)), Float32)
    return tcgen05.make_tmem_copy(atom, cute.local_tile(matrix, (ROWS, width), (0, 0)))


def load_tmem(matrix: cute.Tensor, warp: Int32, chunk: Any, width: int) -> cute.Tensor:
    """Starts to load chunk number `chunk` of a warp's rows. The result is ready after `wait_for_tmem_loads`."""
    copy = tmem_copy(tcgen05.Ld32x32bOp, matrix, width)
    part = copy.get_slice(warp * WARP)
    values = cute.make_rmem_tensor(part.partition_D(cute.make_identity_tensor((ROWS, width))).shape, Float32)
    cute.copy(copy, part.partition_S(cute.local_tile(matrix, (ROWS, width), (0, chunk))), values)
    return cute.make_tensor(values.iterator, width)


def store_tmem(matrix: cute.Tensor, warp: Int32, chunk: Any, values: cute.Tensor) -> None:
    """Starts to store a chunk of a warp's rows. Each pair of 16-bit elements takes one 32-bit column."""
    matrix, values = cute.recast_tensor(matrix, Float32), cute.recast_tensor(values, Float32)
    width = cute.size(values)
    copy = tmem_copy(tcgen05.St32x32bOp, matrix, width)
    part = copy.get_slice(warp * WARP)
    source = cute.make_tensor(values.iterator, part.partition_S(cute.make_identity_tensor((ROWS, width))).shape)
    cute.copy(copy, source, part.partition_D(cute.local_tile(matrix, (ROWS, width), (0, chunk))))


def wait_for_tmem_loads() -> None:
    cute.arch.fence_view_async_tmem_load()


def wait_for_tmem_stores() -> None:
    cute.arch.fence_view_async_tmem_store()


def store_smem(matrix: cute.Tensor, row: Int32, chunk: Any, values: cute.Tensor) -> None:
    """Stores a chunk 16 bytes at a time. The swizzle spreads eight adjacent rows over the banks, so none conflict."""
    vectors = cute.size(values) // VECTOR
    for index in range(vectors):
        target = cute.local_tile(matrix[row, None], (VECTOR,), (chunk * vectors + index,))
        copy_vector(cute.local_tile(values, (VECTOR,), (index,)), target)


def as_tensor(values: Sequence[Float32]) -> cute.Tensor:
    tensor = cute.make_rmem_tensor(len(values), Float32)
    for index, value in enumerate(values):
        tensor[index] = value
    return tensor


def as_list(values: cute.Tensor) -> list[Float32]:
    return [values[index] for index in range(cute.size(values))]


def converted(values: cute.Tensor, dtype: Any) -> cute.Tensor:
    rounded = cute.make_rmem_tensor(cute.size(values), dtype)
    rounded.store(values.load().to(dtype))
    return rounded


def scale(values: cute.Tensor, factor: Float32) -> None:
    for at in range(0, cute.size(values), 2):
        values[at], values[at + 1] = cute.arch.mul_packed_f32x2((values[at], values[at + 1]), (factor, factor))
