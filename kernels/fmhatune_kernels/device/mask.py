"""Which keys a query sees. The causal mask aligns to the bottom right."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32


@dataclass(frozen=True)
class Mask:
    seq: Int32
    seq_k: Int32
    causal: bool
    tile_m: int
    tile_n: int

    def visible(self, row: Int32) -> Int32:
        """How many keys, from the first, a row sees. Zero or less for a row that sees none."""
        if self.causal:
            return cutlass.min(row + 1 + self.seq_k - self.seq, self.seq_k)
        return self.seq_k

    def blocks(self, first_row: Int32) -> Int32:
        """The key blocks that a tile needs. A tile that sees no key takes one, all masked, so it is no special case."""
        keys = cutlass.max(self.visible(first_row + self.tile_m - 1), 1)
        return Int32(Uint32(keys + self.tile_n - 1) // self.tile_n)

    def clear_blocks(self, first_row: Int32) -> Int32:
        """How many key blocks, from the first, every row from `first_row` on sees whole."""
        return Int32(Uint32(cutlass.max(self.visible(first_row), 0)) // self.tile_n)
