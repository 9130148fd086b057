"""Which tiles of queries a thread block computes, and in what order. Every warp role works this out for itself."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

from fmhatune_kernels.device.pairing import cached_kv_heads, paired_heads
from fmhatune_kernels.device.sequences import Sequences, Tile, locate, slots


class Share(NamedTuple):
    """Items that are dealt to the blocks: so many `rounds` to all, and one more to the first `rest` in line."""

    rounds: Int32
    rest: Int32


class Deal(NamedTuple):
    """A persistent causal launch's items: the `pairs` of the first heads' tiles, and then the other heads' tiles."""

    pairs: Int32
    paired_heads: Int32
    by_lone_heads: cute.FastDivmodDivisor
    of_pairs: Share
    of_items: Share


class Extent(NamedTuple):
    """The launch's sizes, with the divisors prepared on the host. Only persistent causal blocks have a `deal`."""

    tiles: Int32
    tiles_per_head: Int32
    heads_per_section: Int32
    all_heads: Int32
    by_tiles_per_head: cute.FastDivmodDivisor
    by_heads: cute.FastDivmodDivisor
    by_group: cute.FastDivmodDivisor
    deal: Any


def _pick(condition: Any, one: Any, other: Any) -> Int32:
    return Int32(cutlass.select_(condition, one, other))


def _deal(heads: Int32, tiles_per_head: Int32, resident: Int32, group: Int32, cached_heads: Int32) -> Deal:
    blocks = cutlass.max(cutlass.min(heads * tiles_per_head, resident), 1)
    paired = paired_heads(heads, tiles_per_head, blocks, group, cached_heads, _pick)
    pairs = paired * tiles_per_head // 2
    shares = (Share(items // blocks, items % blocks) for items in (pairs, heads * tiles_per_head - pairs))
    return Deal(pairs, paired, cute.FastDivmodDivisor(heads - paired), *shares)


def measure(q: cute.Tensor, k: cute.Tensor, queries: Sequences, tile_m: int, deal_to: Any = None) -> Extent:
    """`deal_to` is the number of resident clusters, if they are persistent and the tiles causal."""
    batch, seq, heads, hd = q.shape
    _, seq_k, kv_heads, _ = k.shape
    tiles_per_head = (seq + tile_m - 1) // tile_m if queries.starts is None else slots(queries, tile_m)
    group = heads // kv_heads
    heads_per_section = cutlass.min(cached_kv_heads(seq_k, hd, _pick), kv_heads * batch) * group
    return Extent(
        tiles=tiles_per_head * heads * batch,
        tiles_per_head=tiles_per_head,
        heads_per_section=heads_per_section,
        all_heads=heads * batch,
        by_tiles_per_head=cute.FastDivmodDivisor(tiles_per_head),
        by_heads=cute.FastDivmodDivisor(heads),
        by_group=cute.FastDivmodDivisor(group),
        deal=None if deal_to is None else _deal(heads * batch, tiles_per_head, deal_to, group, heads_per_section),
    )


@dataclass(frozen=True)
class Scheduler:
    """Tiles are numbered head by head, so blocks that run together share K and V.

    Causal tiles differ in length. With one tile a block, the hardware balances them if the longest start first.
    Persistent blocks instead take them in pairs, a long one with a short one, which all cost about the same. A last
    round of pairs could leave most blocks idle, so the last heads' tiles go singly, the longest first, and the line
    of blocks reverses at each round.
    The `ctas` blocks of a cluster take the same tiles, and `tile_m` counts the rows of them all.
    """

    extent: Extent
    queries: Sequences
    tile_m: int
    causal: bool
    persistent: bool
    ctas: int

    @property
    def _dealt(self) -> bool:
        return self.causal and self.persistent

    def _place(self) -> tuple[Int32, Int32]:
        """This cluster's number, and how many there are."""
        shift = self.ctas.bit_length() - 1
        return cute.arch.block_idx()[0] >> shift, cute.arch.grid_dim()[0] >> shift

    def grid(self, resident_blocks: Int32) -> Int32:
        """In clusters, as is the argument."""
        return cutlass.min(self.extent.tiles, resident_blocks) if self.persistent else self.extent.tiles

    def count(self) -> Int32:
        """How many tiles this block has: at least one."""
        if not self.persistent:
            return Int32(1)
        if self._dealt:
            return self._own(self.extent.deal.of_pairs) + self._own(self.extent.deal.of_items)
        block, blocks = self._place()
        return Int32(Uint32(self.extent.tiles - block + blocks - 1) // Uint32(blocks))

    def tile(self, turn: Int32) -> Tile:
        """This block's tile number `turn`. A whole warp asks."""
        block, blocks = self._place()
        if self._dealt:
            flat_head, index = self._as_dealt(turn)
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

    def _in_line(self, round_: Int32) -> Int32:
        block, blocks = self._place()
        return _pick((round_ & 1) == 0, block, blocks - 1 - block)

    def _own(self, share: Share) -> Int32:
        return share.rounds + _pick(self._in_line(share.rounds) < share.rest, 1, 0)

    def _as_dealt(self, turn: Int32) -> tuple[Int32, Int32]:
        deal, (_, blocks) = self.extent.deal, self._place()
        round_ = cutlass.max(turn >> 1, turn - self._own(deal.of_pairs))
        item = round_ * blocks + self._in_line(round_)
        rank, lone_head = divmod(item - deal.pairs, deal.by_lone_heads)
        lone = deal.paired_heads + lone_head, self.extent.tiles_per_head - 1 - rank
        paired = self._long_then_short(2 * item + (turn & 1))
        flat_head, index = (_pick(item < deal.pairs, *both) for both in zip(paired, lone, strict=True))
        return flat_head, index

    def _long_then_short(self, number: Int32) -> tuple[Int32, Int32]:
        """With an odd number of tiles every other head runs backwards, so that two middle tiles make a pair."""
        flat_head, place = divmod(number, self.extent.by_tiles_per_head)
        last = self.extent.tiles_per_head - 1
        place = _pick((flat_head & self.extent.tiles_per_head & 1) == 0, place, last - place)
        from_end = last - (place >> 1)
        return flat_head, _pick((place & 1) == 0, from_end, place >> 1)

    def _longest_first(self, number: Int32) -> tuple[Int32, Int32]:
        """Within each section of heads whose K and V fit the L2."""
        extent = self.extent
        first_head = number // extent.by_tiles_per_head // extent.heads_per_section * extent.heads_per_section
        heads = cutlass.min(extent.heads_per_section, extent.all_heads - first_head)
        place = number - first_head * extent.tiles_per_head
        rank = Int32(Uint32(place) // Uint32(heads))
        return first_head + place - rank * heads, extent.tiles_per_head - 1 - rank
