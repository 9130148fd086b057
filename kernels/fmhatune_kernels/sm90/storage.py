"""The kernel's arguments, and its shared memory laid out as the plan says."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu.warpgroup import SmemLayoutAtomKind, make_smem_layout_atom

from fmhatune_kernels.device.channel import Channel
from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.scheduler import Extent, Scheduler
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
    extent: Extent


def tile_layout(plan: Plan, *shape: int) -> cute.ComposedLayout:
    """(rows, columns[, stages]) with contiguous columns, under the widest swizzle that divides them."""
    swizzle = next(kind for width, kind in _SWIZZLES.items() if shape[1] % width == 0)
    atom = make_smem_layout_atom(swizzle, element_type(plan.spec))
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


@dataclass(frozen=True)
class Block:
    """What all the warp roles of a thread block share."""

    plan: Plan
    arguments: Arguments
    smem: cute.Pointer

    @classmethod
    def create(cls, plan: Plan, arguments: Arguments) -> "Block":
        return cls(plan, arguments, cute.arch.get_dyn_smem(Uint8, alignment=1024))

    @property
    def scheduler(self) -> Scheduler:
        plan = self.plan
        return Scheduler(self.arguments.extent, plan.config.tile_m, plan.spec.causal, plan.persistent)

    @property
    def mask(self) -> Mask:
        config, seq = self.plan.config, self.arguments.output.shape[1]
        return Mask(seq, self.arguments.seq_k, self.plan.spec.causal, config.tile_m, config.tile_n)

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

    def _channel(self, slots_before: Any, stages: int) -> Channel:
        return Channel(cute.recast_ptr(self.smem + self.plan.barrier_offset, dtype=Int64) + 2 * slots_before, stages)

    def k_channel(self) -> Channel:
        return self._channel(0, self.plan.config.kv_stages)

    def v_channel(self) -> Channel:
        return self._channel(self.plan.config.kv_stages, self.plan.config.kv_stages)

    def q_channel(self, warpgroup: Any) -> Channel:
        return self._channel(2 * self.plan.config.kv_stages + warpgroup * self.plan.q_stages, self.plan.q_stages)
