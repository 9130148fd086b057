"""The shared order of tiles, dealt to thread blocks or to pairs of them."""

from dataclasses import dataclass

from cutlass import Int32, Uint32, cute

from fmhatune_kernels.device.scheduler import Scheduler, Tile


@dataclass(frozen=True)
class ClusterScheduler(Scheduler):
    """`ctas` neighbouring blocks take the same tiles. `causal` asks for the orders that balance causal tiles."""

    ctas: int

    def _place(self) -> tuple[Int32, Int32]:
        """This cluster's number, and how many there are."""
        shift = self.ctas - 1
        return cute.arch.block_idx()[0] >> shift, cute.arch.grid_dim()[0] >> shift

    def count(self) -> Int32:
        if not self.persistent:
            return Int32(1)
        cluster, clusters = self._place()

        def share(items: Int32) -> Int32:
            return Int32(Uint32(items - cluster + clusters - 1) // Uint32(clusters))

        tiles = self.extent.tiles
        return share((tiles + 1) >> 1) + share(tiles >> 1) if self.causal else share(tiles)

    def tile(self, turn: Int32) -> Tile:
        cluster, clusters = self._place()
        if not self.causal:
            flat_head, index = divmod(cluster + turn * clusters, self.extent.by_tiles_per_head)
        elif self.persistent:
            flat_head, index = self._long_then_short(2 * (cluster + (turn >> 1) * clusters) + (turn & 1))
        else:
            flat_head, index = self._longest_first(cluster)
        batch, head = divmod(flat_head, self.extent.by_heads)
        return Tile(index * self.tile_m, head, batch)
