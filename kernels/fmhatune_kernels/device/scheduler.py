"""Which tiles of queries a thread block computes, and in what order. Every warp role works this out for itself."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from fmhatune_kernels.device.sequences import Sequences, Tile, locate, slots

# The K and V of the heads that run together should stay in the L2, of which one SM reaches half directly.
_L2_SHARE = 20 * 2**20


class Extent(NamedTuple):
    """The launch's sizes, with the divisors prepared on the host."""

    tiles: Int32
    tiles_per_head: Int32
    heads_per_section: Int32
    all_heads: Int32
    by_tiles_per_head: cute.FastDivmodDivisor
    by_heads: cute.FastDivmodDivisor
    by_group: cute.FastDivmodDivisor


def measure(q: cute.Tensor, k: cute.Tensor, queries: Sequences, tile_m: int) -> Extent:
    batch, seq, heads, hd = q.shape
    _, seq_k, kv_heads, _ = k.shape
    tiles_per_head = (seq + tile_m - 1) // tile_m if queries.starts is None else slots(queries, tile_m)
    group = heads // kv_heads
    cached_kv_heads = cutlass.max(Int32(_L2_SHARE // (Int64(seq_k) * hd * 4)), 1)
    return Extent(
        tiles=tiles_per_head * heads * batch,
        tiles_per_head=tiles_per_head,
        heads_per_section=cutlass.min(cached_kv_heads, kv_heads * batch) * group,
        all_heads=heads * batch,
        by_tiles_per_head=cute.FastDivmodDivisor(tiles_per_head),
        by_heads=cute.FastDivmodDivisor(heads),
        by_group=cute.FastDivmodDivisor(group),
    )


@dataclass(frozen=True)
class Scheduler:
    """Tiles are numbered head by head, so blocks that run together share K and V.

    Causal tiles differ in length. With one tile a block, the hardware balances them if the longest start first.
    Persistent blocks instead take them in pairs, a long one with a short one, which all cost about the same.
    The `ctas` blocks of a cluster take the same tiles, and `tile_m` counts the rows of them all.
    """

    extent: Extent
    queries: Sequences
    tile_m: int
    causal: bool
    persistent: bool
    ctas: int

    @property
    def _paired(self) -> bool:
        return self.causal and self.persistent

    def _place(self) -> tuple[Int32, Int32]:
        """This cluster's number, and how many there are."""
        shift = self.ctas.bit_length() - 1
        return cute.arch.block_idx()[0] >> shift, cute.arch.grid_dim()[0] >> shift

    def grid(self, resident_blocks: Int32) -> Int32:
        """In clusters, as is the argument."""
        tiles = self.extent.tiles
        if not self.persistent:
            return tiles
        return cutlass.min((tiles + 1) // 2 if self._paired else tiles, resident_blocks)

    def count(self) -> Int32:
        """How many tiles this block has: at least one."""
        if not self.persistent:
            return Int32(1)
        block, blocks = self._place()

        def share(items: Int32) -> Int32:
            return Int32(Uint32(items - block + blocks - 1) // Uint32(blocks))

        tiles = self.extent.tiles
        return share((tiles + 1) >> 1) + share(tiles >> 1) if self._paired else share(tiles)

    def tile(self, turn: Int32) -> Tile:
        """This block's tile number `turn`. A whole warp asks."""
        block, blocks = self._place()
        if self._paired:
            flat_head, index = self._long_then_short(2 * (block + (turn >> 1) * blocks) + (turn & 1))
        elif self.causal:
            flat_head, index = self._longest_first(block)
        else:
            flat_head, index = divmod(block + turn * blocks, self.extent.by_tiles_per_head)
        batch, head = divmod(flat_head, self.extent.by_heads)
        if self.queries.starts is None:
            return Tile(index * self.tile_m, head, batch)
        row, batch = locate(self.queries, index, self.tile_m)
        return Tile(row, head, batch)

    def kv_head(self, tile: Tile) -> Int32:
        return tile.head // self.extent.by_group

    def _long_then_short(self, number: Int32) -> tuple[Int32, Int32]:
        """With an odd number of tiles every other head runs backwards, so that two middle tiles make a pair."""
        flat_head, place = divmod(number, self.extent.by_tiles_per_head)
        last = self.extent.tiles_per_head - 1
        place = Int32(cutlass.select_((flat_head & self.extent.tiles_per_head & 1) == 0, place, last - place))
        from_end = last - (place >> 1)
        return flat_head, Int32(cutlass.select_((place & 1) == 0, from_end, place >> 1))

    def _longest_first(self, number: Int32) -> tuple[Int32, Int32]:
        """Within each section of heads whose K and V fit the L2."""
        extent = self.extent
        first_head = number // extent.by_tiles_per_head // extent.heads_per_section * extent.heads_per_section
        heads = cutlass.min(extent.heads_per_section, extent.all_heads - first_head)
        place = number - first_head * extent.tiles_per_head
        rank = Int32(Uint32(place) // Uint32(heads))
        return first_head + place - rank * heads, extent.tiles_per_head - 1 - rank
