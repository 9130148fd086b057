"""A CTA's shared memory, tensor memory and pipelines, laid out as the plan says."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import tcgen05

from fmhatune_kernels.backward.cta import BaseCta
from fmhatune_kernels.backward.passes import Stages
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm100.backward.plan import Pass
from fmhatune_kernels.sm100.gemm import in_smem
from fmhatune_kernels.sm100.pipeline import Pipeline

_LOADED = (*Stages._fields, "row_values")  # These pipelines have nothing to do with tensor memory.
_TAIL_BARRIERS = 2


def tile_layout(plan: Pass, region: str, *stages: int) -> cute.ComposedLayout:
    """The layout of a region of shared memory as (rows, columns[, stages]): panels with a 128-byte swizzle."""
    atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, element_type(plan.spec))
    shape = (*plan.tile_shape(region), *stages)
    return cute.tile_to_shape(atom, shape, tuple(range(len(shape))))


@dataclass(frozen=True)
class Cta(BaseCta):
    plan: Pass
    tmem: Any = None  # the address of its tensor memory, once that is allocated

    def tiles(self, region: str) -> cute.Tensor:
        """A region that TMA fills, as (rows, columns, stages)."""
        layout = tile_layout(self.plan, region, getattr(self.plan.stages, region))
        return in_smem(self.smem + self.plan.smem_offsets[region], layout, element_type(self.plan.spec))

    def smem_address(self, region: str) -> Int32:
        return Int32(self.smem.toint()) + self.plan.smem_offsets[region]

    def tile_address(self, region: str, item: Int32) -> Int32:
        """Where the tile lies that holds an item of the region's pipeline."""
        return self.smem_address(region) + self.pipeline(region).stage(item) * self.plan.tile_bytes(region)

    def tmem_address(self, region: str) -> Int32:
        return self.tmem + self.plan.tmem_offsets[region]

    @property
    def tmem_address_slot(self) -> cute.Pointer:
        """Where the allocation leaves its address."""
        return self.pointer("barriers", Int32)

    def tail_barrier(self, load_warp: int) -> cute.Pointer:
        return self.pointer("barriers", Int64) + 1 + load_warp

    def pipeline(self, name: str) -> Pipeline:
        shapes = self.plan.pipelines
        earlier_stages = sum(shape.stages for shape in list(shapes.values())[: list(shapes).index(name)])
        barriers = self.tail_barrier(_TAIL_BARRIERS) + 2 * earlier_stages
        return Pipeline(barriers, shapes[name].stages, fenced=name not in _LOADED)

    def is_released(self, name: str) -> bool:
        """Whether a pipeline's consumers release its stages, and its producers acquire them."""
        return name in self.plan.pipelines and self.plan.pipelines[name].empty_arrivals > 0
