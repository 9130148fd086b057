"""The tile scheduler: `tile_order.py` traced on the DSL's integers. Every warp role runs it for itself."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute

from fmhatune_kernels.device.sequences import Coord, Sequences, find_packed_tile, packed_tile_count
from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.device.tile_order import IntegerOps, SchedulerParams, TileOrder, scheduler_params
from fmhatune_kernels.problem import Spec

DSL_OPS = IntegerOps(
    select=lambda condition, yes, no: Int32(cutlass.select_(condition, yes, no)),
    minimum=cutlass.min,
    maximum=cutlass.max,
    unsigned_divide=lambda dividend, divisor: Int32(Uint32(dividend) // Uint32(divisor)),
    divisor=cute.FastDivmodDivisor,
)


def make_scheduler_params(
    spec: Spec, given: Given, queries: Sequences, tile_m: int, pair_among: Any
) -> SchedulerParams:
    """The scheduler's parameters, on the host. `pair_among` is as in `scheduler_params`."""
    batch, seq, heads, _ = given.q.shape
    _, seq_k, kv_heads, _ = given.k.shape
    tiles_per_head = (seq + tile_m - 1) // tile_m if queries.starts is None else packed_tile_count(queries, tile_m)
    return scheduler_params(
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        tiles_per_head=tiles_per_head,
        seq_k=seq_k,
        hd=spec.hd,
        hd_v=spec.head_size_v,
        pair_among=pair_among,
        ops=DSL_OPS,
    )


@cute.jit
def rounds_to_repeat(params: SchedulerParams, clusters: Int32) -> Int32:
    """After how many rounds persistent clusters, which take work tiles in turn, start again at a head's first tile."""
    divisor, remainder = Int32(clusters), Int32(params.tiles_per_head)
    while remainder > 0:
        divisor, remainder = remainder, divisor % remainder
    return cutlass.max(params.tiles_per_head // divisor, 1)


@dataclass(frozen=True)
class TileScheduler:
    """A CTA's work tiles. The `ctas` CTAs of a cluster take the same ones, and `tile_m` counts the rows of them all."""

    params: SchedulerParams
    queries: Sequences
    tile_m: int
    balanced: bool
    persistent: bool
    ctas: int
    cluster: Any = None  # if it is not the one that the CTA was launched in

    def _cluster_position(self) -> tuple[Int32, Int32]:
        shift = self.ctas.bit_length() - 1
        cluster = cute.arch.block_idx()[0] >> shift if self.cluster is None else self.cluster
        return cluster, cute.arch.grid_dim()[0] >> shift

    @property
    def _order(self) -> TileOrder:
        return TileOrder(self.params, self.balanced, self.persistent, self._cluster_position, DSL_OPS)

    def grid_clusters(self, resident_clusters: Int32) -> Int32:
        """How many clusters to launch, on a GPU that holds `resident_clusters` at once."""
        return cutlass.min(self.params.tiles, resident_clusters) if self.persistent else self.params.tiles

    def work_count(self) -> Int32:
        """How many work tiles this CTA has: at least one."""
        return Int32(self._order.work_count())

    def work_tile(self, work_index: Int32) -> Coord:
        """Where this CTA's work tile number `work_index` starts. All lanes of a warp must call it together."""
        flat_head, tile = self._order.head_and_tile(work_index)
        batch, head = divmod(flat_head, self.params.by_heads)
        if self.queries.starts is None:
            return Coord(tile * self.tile_m, head, batch)
        row, batch = find_packed_tile(self.queries, tile, self.tile_m)
        return Coord(row, head, batch)

    def kv_head(self, work: Coord) -> Int32:
        return work.head // self.params.by_group
