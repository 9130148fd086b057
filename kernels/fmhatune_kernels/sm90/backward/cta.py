"""A CTA's shared memory and pipelines, laid out as the plan says."""

from dataclasses import dataclass

from cutlass import AddressSpace, Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu.warpgroup import SmemLayoutAtomKind, make_smem_layout_atom

from fmhatune_kernels.backward.cta import BaseCta, Params
from fmhatune_kernels.backward.passes import Stages
from fmhatune_kernels.device.pipeline import Pipeline
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm90.backward.plan import DS_BUFFERS, Pass, swizzle_columns

# By the 16-bit columns of one swizzled row.
_SWIZZLES = {64: SmemLayoutAtomKind.K_SW128, 32: SmemLayoutAtomKind.K_SW64, 16: SmemLayoutAtomKind.K_SW32}


def ds_buffer(step_number: Int32) -> Int32:
    """Which buffer holds a step's dS, in a pass that adds to dQ."""
    return step_number & (DS_BUFFERS - 1)


def tile_layout(plan: Pass, region: str, *stages: int) -> cute.ComposedLayout:
    """The layout of a region of shared memory as (rows, columns[, stages]), with the widest swizzle that suits it."""
    rows = plan.streamed_rows if region.startswith("streamed") else plan.resident_rows
    columns = {"score": plan.hd, "value": plan.hd_v}.get(region.partition("_")[2], plan.streamed_rows)
    # Each consumer's channels of K, for its piece of dQ, must start at a whole row of the swizzle.
    divided = plan.dq_piece[1] if plan.adds_to_dq and region == "resident_score" else columns
    swizzle = _SWIZZLES[swizzle_columns(divided)]
    shape = (rows, columns, *stages)
    return cute.tile_to_shape(make_smem_layout_atom(swizzle, element_type(plan.spec)), shape, tuple(range(len(shape))))


@dataclass(frozen=True)
class Cta(BaseCta):
    plan: Pass

    @classmethod
    def create(cls, plan: Pass, params: Params) -> "Cta":
        # The shuffle keeps ptxas from making the address again at each use, from a slow special register.
        address = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()))
        return cls(plan, params, cute.make_ptr(Uint8, address, AddressSpace.smem, assumed_align=1024))

    def tiles(self, region: str) -> cute.Tensor:
        """A region of 16-bit tiles, as (rows, columns, stages)."""
        plan = self.plan
        stages = {**plan.stages._asdict(), "p": 1, "ds": DS_BUFFERS if plan.adds_to_dq else 1}[region]
        layout = tile_layout(plan, region, stages)
        start = cute.recast_ptr(self.smem + plan.smem_offsets[region], layout.inner, element_type(plan.spec))
        return cute.make_tensor(start, layout.outer)

    def pipeline(self, region: str) -> Pipeline:
        index = Stages._fields.index(region)
        return Pipeline(self.pointer("barriers", Int64) + 2 * sum(self.plan.stages[:index]), self.plan.stages[index])

    def tail_barrier(self, producer_warp: int) -> cute.Pointer:
        return self.pointer("barriers", Int64) + 2 * sum(self.plan.stages) + producer_warp
