"""Where the Q tiles lie: in the caller's tensors, and in the workspace."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from fmhatune_kernels.device.sequences import Coord, Sequences, find_packed_tile, packed_tile_count

THREADS = 256  # of a small kernel's CTA
FLOATS = 4  # in 16 bytes


def copy_floats(source: cute.Tensor, target: cute.Tensor) -> None:
    """Copies `FLOATS` values of float32 with one instruction."""
    cute.copy(
        cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), source.element_type, num_bits_per_copy=128), source, target
    )


def vector_at(pointer: cute.Pointer, index: Any, size: int) -> cute.Tensor:
    """Vector number `index` of an array of vectors, each of `size` elements."""
    offset = index * size
    return cute.make_tensor(pointer + (offset if isinstance(offset, int) else cute.assume(offset, divby=size)), size)


def divide(dividend: Int32, divisor: Any) -> tuple[Int32, Int32]:
    """`divmod` of numbers that are not negative, which spares the corrections for a sign."""
    return Int32(Uint32(dividend) // Uint32(divisor)), Int32(Uint32(dividend) % Uint32(divisor))


def run_of(tensor: cute.Tensor, number: Int32, size: int) -> cute.Pointer:
    """Where the `size` values of the Q tile with this number start, in a tensor of the workspace."""
    return tensor.iterator + cute.assume(Int64(Uint32(number)) * size, divby=size)


@dataclass(frozen=True)
class QTiles:
    """The Q tiles of a call, which the workspace holds by their numbers. A packed batch has some empty ones."""

    queries: Sequences
    heads: Int32
    tile_m: int

    @property
    def per_head(self) -> Int32:
        """How many tiles one head has: for one sequence of a dense batch, or for all of a packed one."""
        if self.queries.starts is None:
            return divide(self.queries.rows + self.tile_m - 1, self.tile_m)[0]
        return packed_tile_count(self.queries, self.tile_m)

    def first_number(self, sequence: Int32, head: Int32) -> Int32:
        """The number of a sequence's first tile in one head. Its others follow, and the next head is `per_head` on."""
        if self.queries.starts is None:
            return (sequence * self.heads + head) * self.per_head
        return head * self.per_head + divide(self.queries.start(sequence), self.tile_m)[0] + sequence

    def of_cta(self) -> tuple[Int32, Coord]:
        """The tile of this CTA in a launch with one for each: its number, and where it starts in its sequence.

        CTAs take the batch from its end. The main kernel starts with what the launch before it left in the L2, and
        leaves there what the launch after it takes first. All lanes of a warp must call this together.
        """
        rest, head = divide(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], self.heads)
        if self.queries.starts is None:
            batch, tile = divide(rest, self.per_head)
            return self.first_number(batch, head) + tile, Coord(tile * self.tile_m, head, batch)
        row, sequence = find_packed_tile(self.queries, rest, self.tile_m)
        return head * self.per_head + rest, Coord(row, head, sequence)
