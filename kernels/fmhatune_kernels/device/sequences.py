"""Where a sequence's rows lie: in a batch of equal lengths, or packed end to end with those of other lengths."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

_LANES = 32


class Tile(NamedTuple):
    """`row` counts from the start of sequence number `batch`."""

    row: Int32
    head: Int32
    batch: Int32


class Sequences(NamedTuple):
    """The queries or the keys. `rows` is the tensor's second size. A packed batch has `starts`."""

    rows: Int32
    starts: Any

    def start(self, batch: Int32) -> Int32:
        """The host cannot check a tensor on the GPU without waiting for it, so bad values are made harmless here."""
        return cutlass.min(cutlass.max(self.starts[batch], 0), self.rows)

    def length(self, batch: Int32) -> Int32:
        return self.rows if self.starts is None else cutlass.max(self.start(batch + 1) - self.start(batch), 0)

    def in_tensor(self, tile: Tile) -> tuple[Tile, Int32]:
        """A tile's place in the tensor as it was given, and the row at which its sequence ends."""
        if self.starts is None:
            return tile, self.rows
        start = self.start(tile.batch)
        return Tile(start + tile.row, tile.head, Int32(0)), start + self.length(tile.batch)

    def for_load(self, tile: Tile) -> Tile:
        """In a packed batch, a load runs on into the next sequence."""
        return self.in_tensor(tile)[0]

    def for_store(self, tile: Tile) -> Tile:
        """A tile's coordinates in a clipped `tma_view`."""
        if self.starts is None:
            return tile
        length = self.length(tile.batch)
        return Tile(self.rows - length + tile.row, tile.head, self.start(tile.batch) + length)


def tma_view(tensor: cute.Tensor, width: int, clipped: bool) -> cute.Tensor:
    """As (seq, hd, heads, batch). TMA reads zeros past each size and writes nothing there, which pads hd to `width`.

    A `clipped` view of a packed tensor has one long sequence for each row at which a real one might end. A real
    sequence is the last rows of such a one, so a store stops at its end. It is for stores only: part of the view lies
    before the tensor, and loads through it faulted on an H200 though their boxes did not.
    """
    (batch, rows, heads, hd), (batch_step, row_step, head_step, _) = tensor.shape, tensor.stride
    start = tensor.iterator
    if clipped:
        batch, batch_step = rows + 1, row_step
        address = start.toint() - Int64(rows) * row_step * (tensor.element_type.width // 8)
        start = cute.make_ptr(tensor.element_type, address, cute.AddressSpace.gmem, assumed_align=16)
    shape = (rows, hd if hd == width else Int32(hd), heads, batch)
    return cute.make_tensor(start, cute.make_layout(shape, stride=(row_step, 1, head_step, batch_step)))


def _first_slot(queries: Sequences, batch: Int32, tile_m: int) -> Int32:
    return Int32(Uint32(queries.start(batch)) // tile_m) + batch


def slots(queries: Sequences, tile_m: int) -> Int32:
    """The tiles of one head of a packed batch. Numbering them takes no sum if each sequence may leave one empty."""
    return queries.rows // tile_m + queries.starts.shape[0] - 1


@cute.jit
def locate(queries: Sequences, slot: Int32, tile_m: cutlass.Constexpr) -> tuple[Int32, Int32]:
    """A slot's row and sequence. A whole warp searches, each lane trying one place."""
    low, width = Int32(0), Int32(queries.starts.shape[0] - 1)
    while width > 1:
        stride = Int32(Uint32(width + _LANES - 1) // _LANES)
        ahead = cute.arch.lane_idx() * stride
        begun = _first_slot(queries, low + cutlass.min(ahead, width), tile_m) <= slot
        passed = cutlass.max(Int32(cute.arch.popc(cute.arch.vote_ballot_sync(begun & (ahead < width)))) - 1, 0) * stride
        low, width = low + passed, cutlass.min(stride, width - passed)
    index = slot - _first_slot(queries, low, tile_m)
    return Int32(cutlass.select_(index < 0, queries.rows, index * tile_m)), low
