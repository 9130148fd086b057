"""One kernel launch, complete: the code, its shape, its parameters and the memory that they point to."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fmhatune.errors import UsageError

Dim3 = tuple[int, int, int]
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Named from Python 3.13; this is Linux's value.


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in the kernel's global memory. The kernel may touch its elements and nothing between them."""

    name: str
    address: int  # Where the parameters believe its first element to be.
    tensor: torch.Tensor


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel's PTX, with all that CUDA would be given to run it."""

    ptx: str
    grid: Dim3  # In CTAs.
    block: Dim3  # The threads of one CTA.
    cluster: Dim3  # In CTAs.
    smem: int  # Bytes of dynamic shared memory.
    params: tuple[bytes, ...]
    buffers: tuple[Buffer, ...]
    programmatic: bool = False  # Whether it may start before the launch before it has ended, as with `use_pdl`.

    def tensor(self, name: str) -> torch.Tensor:
        """The buffer of that name, as it is now."""
        return {buffer.name: buffer.tensor for buffer in self.buffers}[name]


def aligned_bytes(size: int, alignment: int) -> torch.Tensor:
    """Zeros whose address is a multiple of `alignment`, which may be more than torch's allocator gives."""
    memory = torch.zeros(size + alignment, dtype=torch.uint8)
    start = -memory.data_ptr() % alignment
    return memory[start : start + size]


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take no memory until they are written."""
    count = math.prod(shape)
    size = max(count, 1) * dtype.itemsize
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot map {size:,} bytes for a tensor: {error}") from error
    return torch.frombuffer(pages, dtype=dtype)[:count].view(tuple(shape))


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a view's first to its last, with all that lies between."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
