"""The kernel's arguments, and its shared memory laid out as the plan says."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import AddressSpace, Float32, Int32, Int64, Uint8, cute, select_
from cutlass.cute.nvgpu.warpgroup import SmemLayoutAtomKind, make_smem_layout_atom

from fmhatune_kernels.device.channel import Channel
from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.scheduler import Extent, Scheduler, Tile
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
    scale_log2: Float32
    store_lse: Int32
    seq_k: Int32
    overhang: Int32
    extent: Extent


def tile_layout(plan: Plan, *shape: int) -> cute.ComposedLayout:
    """(rows, columns[, stages]) with contiguous columns, under the widest swizzle that divides them."""
    swizzle = next(kind for width, kind in _SWIZZLES.items() if shape[1] % width == 0)
    atom = make_smem_layout_atom(swizzle, element_type(plan.spec))
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def scheduler_of(plan: Plan, extent: Extent) -> Scheduler:
    return Scheduler(extent, plan.span, plan.spec.causal, plan.persistent, plan.config.ctas)


def overhang(plan: Plan, seq: Int32, extent: Extent) -> Int32:
    """The rows by which causal tiles start early, so that the one with idle warpgroups is the first and shortest."""
    return (extent.tiles_per_head * plan.span - seq) // plan.rows * plan.rows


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
        return scheduler_of(self.plan, self.arguments.extent)

    @property
    def rank(self) -> Any:
        """In the cluster."""
        return cute.arch.block_idx()[0] & 1 if self.plan.config.ctas > 1 else 0

    def key_blocks(self, turn: Int32) -> Int32:
        return self.mask.blocks(self.scheduler.tile(turn).row - self.arguments.overhang * self.plan.spec.causal)

    def rows_at(self, warpgroup: Int32, turn: Int32) -> Tile:
        """A consumer's share of a tile. One that lies before the first row is put past the last, where TMA clips it."""
        plan, tile = self.plan, self.scheduler.tile(turn)
        row = tile.row + self.rank * plan.config.tile_m + warpgroup * plan.rows
        if plan.spec.causal:
            row -= self.arguments.overhang
            row = Int32(select_(row < 0, self.arguments.output.shape[1], row))
        return tile._replace(row=row)

    @property
    def mask(self) -> Mask:
        plan, seq = self.plan, self.arguments.output.shape[1]
        return Mask(seq, self.arguments.seq_k, plan.spec.causal, plan.span, plan.config.tile_n)

    def _tiles(self, offset: Any, *shape: int) -> cute.Tensor:
        layout = tile_layout(self.plan, *shape)
        start = self.smem + (offset if isinstance(offset, int) else cute.assume(offset, divby=1024))
        return cute.make_tensor(cute.recast_ptr(start, layout.inner, element_type(self.plan.spec)), layout.outer)

    def k_tiles(self) -> cute.Tensor:
        return self._tiles(0, self.plan.config.tile_n, self.plan.spec.hd, self.plan.config.kv_stages)

    def v_tiles(self) -> cute.Tensor:
        return self._tiles(self.plan.v_offset, self.plan.config.tile_n, self.plan.spec.hd, self.plan.config.kv_stages)

    def q_tiles(self, warpgroup: Int32) -> cute.Tensor:
        plan = self.plan
        offset = plan.q_offset + warpgroup * (plan.q_stages * plan.q_bytes)
        return self._tiles(offset, plan.rows, plan.spec.hd, plan.q_stages)

    def p_tile(self, warpgroup: Int32) -> cute.Tensor:
        plan = self.plan
        return self._tiles(plan.p_offset + warpgroup * plan.p_bytes, plan.rows, plan.config.tile_n)

    def _channel(self, slots_before: Any, stages: int, ctas: int = 1) -> Channel:
        barriers = cute.recast_ptr(self.smem + self.plan.barrier_offset, dtype=Int64)
        return Channel(barriers + 2 * slots_before, stages, ctas)

    def k_channel(self) -> Channel:
        return self._channel(0, self.plan.config.kv_stages, self.plan.config.ctas)

    def v_channel(self) -> Channel:
        return self._channel(self.plan.config.kv_stages, self.plan.config.kv_stages, self.plan.config.ctas)

    def q_channel(self, warpgroup: Any) -> Channel:
        return self._channel(2 * self.plan.config.kv_stages + warpgroup * self.plan.q_stages, self.plan.q_stages)
