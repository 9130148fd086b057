"""The kernel's arguments, and its shared memory laid out as the plan says."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, Int64, Uint8, cute, select_
from cutlass.cute.nvgpu.warpgroup import SmemLayoutAtomKind, make_smem_layout_atom

from fmhatune_kernels.device.channel import Channel
from fmhatune_kernels.device.mask import Lengths, Mask
from fmhatune_kernels.device.scaling import Scaling
from fmhatune_kernels.device.scheduler import Extent, Scheduler
from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm90.plan import Plan

_SWIZZLES = {64: SmemLayoutAtomKind.K_SW128, 32: SmemLayoutAtomKind.K_SW64, 16: SmemLayoutAtomKind.K_SW32}


class Mapped(NamedTuple):
    """A tensor as TMA sees it: its tensor map, and its coordinates as (seq, hd, heads, batch)."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor


class Arguments(NamedTuple):
    q: Mapped
    k: Mapped
    v: Mapped
    o: Mapped
    output: cute.Tensor
    lse: cute.Tensor
    scaling: Scaling
    store_lse: Int32
    lengths: Lengths
    overhang: Int32
    extent: Extent


def tile_layout(plan: Plan, *shape: int) -> cute.ComposedLayout:
    """(rows, columns[, stages]) with contiguous columns, under the widest swizzle that divides them."""
    swizzle = next(kind for width, kind in _SWIZZLES.items() if shape[1] % width == 0)
    atom = make_smem_layout_atom(swizzle, element_type(plan.spec))
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def scheduler_of(plan: Plan, arguments: Arguments) -> Scheduler:
    return Scheduler(
        arguments.extent, arguments.lengths.queries, plan.span, plan.spec.causal, plan.persistent, plan.config.ctas
    )


@dataclass(frozen=True)
class Block:
    """What all the warp roles of a thread block share."""

    plan: Plan
    arguments: Arguments
    smem: cute.Pointer

    @classmethod
    def create(cls, plan: Plan, arguments: Arguments) -> "Block":
        # ptxas would rather make the address again at each use than keep it, from a slow special register.
        # It cannot see through a shuffle.
        address = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()))
        return cls(plan, arguments, cute.make_ptr(Uint8, address, AddressSpace.smem, assumed_align=1024))

    @property
    def scheduler(self) -> Scheduler:
        return scheduler_of(self.plan, self.arguments)

    @property
    def rank(self) -> Any:
        """In the cluster."""
        return cute.arch.block_idx()[0] & 1 if self.plan.config.ctas > 1 else 0

    @property
    def _overhangs(self) -> bool:
        return self.plan.spec.causal and not self.plan.spec.varlen

    def tile(self, turn: Int32) -> Tile:
        tile = self.scheduler.tile(turn)
        return tile._replace(row=tile.row - self.arguments.overhang) if self._overhangs else tile

    def share(self, warpgroup: Int32, tile: Tile) -> Tile:
        """A consumer's share of a tile. One that lies before the first row is put past the last, where TMA clips it."""
        row = tile.row + self.rank * self.plan.config.tile_m + warpgroup * self.plan.rows
        if self._overhangs:
            row = Int32(select_(row < 0, self.arguments.lengths.queries.rows, row))
        return tile._replace(row=row)

    def mask(self, tile: Tile) -> Mask:
        return Mask.of(self.plan.spec, self.arguments.lengths, tile, self.plan.span, self.plan.config.tile_n)

    def _tiles(self, offset: Any, *shape: int) -> cute.Tensor:
        layout = tile_layout(self.plan, *shape)
        start = self.smem + (offset if isinstance(offset, int) else cute.assume(offset, divby=1024))
        return cute.make_tensor(cute.recast_ptr(start, layout.inner, element_type(self.plan.spec)), layout.outer)

    def k_tiles(self) -> cute.Tensor:
        return self._tiles(0, self.plan.config.tile_n, self.plan.width, self.plan.config.kv_stages)

    def v_tiles(self) -> cute.Tensor:
        return self._tiles(self.plan.v_offset, self.plan.config.tile_n, self.plan.width, self.plan.config.kv_stages)

    def q_tiles(self, warpgroup: Int32) -> cute.Tensor:
        plan = self.plan
        offset = plan.q_offset + warpgroup * (plan.q_stages * plan.q_bytes)
        return self._tiles(offset, plan.rows, plan.width, plan.q_stages)

    def p_tile(self, warpgroup: Int32) -> cute.Tensor:
        plan = self.plan
        return self._tiles(plan.p_offset + warpgroup * plan.p_bytes, plan.rows, plan.config.tile_n)

    def _channel(self, slots_before: Any, stages: int, ctas: int = 1) -> Channel:
        barriers = cute.recast_ptr(self.smem + self.plan.barrier_offset, dtype=Int64)
        return Channel(barriers + 2 * slots_before, stages, ctas)

    def tail_barrier(self) -> cute.Pointer:
        return self._channel(self.plan.slots, 0).barriers

    def k_channel(self) -> Channel:
        return self._channel(0, self.plan.config.kv_stages, self.plan.config.ctas)

    def v_channel(self) -> Channel:
        return self._channel(self.plan.config.kv_stages, self.plan.config.kv_stages, self.plan.config.ctas)

    def q_channel(self, warpgroup: Any) -> Channel:
        return self._channel(2 * self.plan.config.kv_stages + warpgroup * self.plan.q_stages, self.plan.q_stages)
