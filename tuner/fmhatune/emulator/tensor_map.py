"""Packs tiled tensor maps, for host code that would ask the CUDA driver to. native/tensor_map.cpp reads them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from fmhatune.errors import UsageError

BYTES = 128
# The driver's numbers of element types, to those of `tensormap.replace`, which a packed map holds.
DRIVER_TYPES = {number: number for number in range(8)} | {8: 9, 9: 10, 10: 8}
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)
_MOST_RANK = 5


@dataclass(frozen=True)
class TensorMap:
    """A tensor and the box that TMA copies of it. Dimensions run from the innermost, as CUDA has them."""

    address: int
    element_type: int  # As `tensormap.replace` numbers it.
    sizes: Sequence[int]
    strides: Sequence[int]  # In bytes, from the second dimension's.
    box: Sequence[int]
    swizzle: int  # 0 for none; 1, 2 and 3 for 32, 64 and 128 bytes.

    def _check(self) -> None:
        """Refuses what the driver refuses."""
        if not 0 <= self.element_type < len(_ELEMENT_BYTES) or not 0 <= self.swizzle <= 3:
            raise UsageError(f"a tensor map of type {self.element_type} with swizzle {self.swizzle} is not emulated")
        if not 1 <= len(self.sizes) <= _MOST_RANK or not all(1 <= size <= 1 << 32 for size in self.sizes):
            raise UsageError(f"a tensor map cannot have the sizes {list(self.sizes)}")
        if self.address % 16 or not all(0 <= stride < 1 << 40 and stride % 16 == 0 for stride in self.strides):
            raise UsageError(
                f"a tensor map's address and strides must be multiples of 16 bytes, not {self.address:#x} and "
                f"{list(self.strides)}"
            )
        row_bytes = self.box[0] * _ELEMENT_BYTES[self.element_type]
        too_wide = self.swizzle and row_bytes > 16 << self.swizzle
        if row_bytes % 16 or too_wide or not all(1 <= size <= 256 for size in self.box):
            raise UsageError(f"a tensor map with swizzle {self.swizzle} cannot have the box {list(self.box)}")

    def pack(self) -> bytes:
        self._check()
        unused = [0] * (_MOST_RANK - len(self.sizes))
        flags = 1 << 1 | (len(self.sizes) - 1) << 4 | self.element_type << 7 | self.swizzle << 13
        units = [stride // 16 for stride in self.strides] + unused
        low_words = [unit & 0xFFFFFFFF for unit in units]
        high_nibbles = sum(unit >> 32 << 4 * n for n, unit in enumerate(units))
        sizes, box = ([size - 1 for size in each] + unused for each in (self.sizes, self.box))
        return struct.pack("<QI4II5I3x5B", self.address, flags, *low_words, high_nibbles, *sizes, *box).ljust(
            BYTES, b"\0"
        )
