"""The kernel's arguments, and its shared and tensor memory laid out as the plan says."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu import cpasync, tcgen05

from fmhatune_kernels.device.mask import Lengths, Mask
from fmhatune_kernels.device.scaling import Scaling
from fmhatune_kernels.device.scheduler import Extent, Scheduler
from fmhatune_kernels.device.sequences import Tile
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm100.channel import Channel
from fmhatune_kernels.sm100.layouts import Product, as_matrix, in_smem, in_tmem
from fmhatune_kernels.sm100.plan import ROWS, SLAB, WARP, Plan


class Mapped(NamedTuple):
    """A tensor as TMA sees it: its tensor map, and its coordinates as (seq, hd, heads, batch)."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    def ends(self, at: Tile, column: Any, matrix: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
        """The shared and the global end of one copy. Rows past the tensor read as 0 and are not written."""
        rest = cute.domain_offset((at.row, column), self.coordinates[None, None, at.head, at.batch])
        box = cute.local_tile(rest, (cute.size(matrix, mode=[0]), cute.size(matrix, mode=[1])), (0, 0))
        near, far = cpasync.tma_partition(
            self.atom, 0, cute.make_layout(1), cute.group_modes(matrix, 0, 2), cute.group_modes(box, 0, 2)
        )
        return near, far


class Arguments(NamedTuple):
    q: Mapped
    k: Mapped
    v: Mapped
    o: Mapped
    lse: cute.Tensor
    scaling: Scaling
    store_lse: Int32
    lengths: Lengths
    extent: Extent


class Seat(NamedTuple):
    """A thread's place: its warpgroup within its role, its warp within that, and its row of a tile."""

    warpgroup: Int32
    warp: Int32
    row: Int32


def score_product(plan: Plan) -> Product:
    return Product.of_scores(element_type(plan.spec), plan.width, plan.config.tile_n, plan.ctas)


def output_product(plan: Plan) -> Product:
    return Product.of_output(element_type(plan.spec), plan.width, plan.config.tile_n, plan.ctas, plan.p_in_tmem)


def box_layout(plan: Plan, name: str) -> cute.ComposedLayout:
    """What one TMA copy of Q, K, V or O fills or empties, as (seq, hd)."""
    if name == "O":
        atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, element_type(plan.spec))
        return cute.tile_to_shape(atom, (WARP, SLAB), order=(0, 1))
    if name == "V":
        return cute.select(as_matrix(output_product(plan).b_layout()), mode=[1, 0])
    return as_matrix(score_product(plan).a_layout() if name == "Q" else score_product(plan).b_layout())


def make_scheduler(plan: Plan, arguments: Arguments) -> Scheduler:
    """The plain grid takes even causal tiles in their natural order."""
    balanced = plan.spec.causal and plan.config.schedule != "grid"
    return Scheduler(arguments.extent, arguments.lengths.queries, plan.span, balanced, plan.persistent, plan.ctas)


@dataclass(frozen=True)
class Block:
    """What all the warp roles of a thread block share. A `tile` is 0, or 1 for the second tile in ping-pong."""

    plan: Plan
    arguments: Arguments
    smem: cute.Pointer
    tmem: Any = None  # known once it is allocated

    @classmethod
    def create(cls, plan: Plan, arguments: Arguments) -> "Block":
        return cls(plan, arguments, cute.arch.get_dyn_smem(Uint8, alignment=1024))

    @property
    def scheduler(self) -> Scheduler:
        return make_scheduler(self.plan, self.arguments)

    def mask(self, work: Tile) -> Mask:
        return Mask.of(self.plan.spec, self.arguments.lengths, work, self.plan.span, self.plan.config.tile_n)

    @property
    def rank(self) -> Int32:
        """This block's place in its pair."""
        return cute.arch.block_idx()[0] & 1 if self.plan.ctas > 1 else Int32(0)

    def queries(self, work: Tile, tile: Any) -> Tile:
        """Where this block's rows of a tile start."""
        return work._replace(row=work.row + (tile * self.plan.ctas + self.rank) * ROWS)

    def address(self, name: str, index: Any = 0) -> cute.Pointer:
        region = self.plan.bytes(name)
        offset = region.start + index * region.pitch
        return self.smem + (offset if isinstance(offset, int) else cute.assume(offset, divby=min(region.pitch, 1024)))

    def shared(self, name: str, index: Any, layout: cute.ComposedLayout) -> cute.Tensor:
        return in_smem(self.address(name, index), layout, element_type(self.plan.spec))

    def box(self, name: str, index: Any) -> cute.Tensor:
        return self.shared(name, index, box_layout(self.plan, name))

    def tail_barrier(self) -> cute.Pointer:
        return cute.recast_ptr(self.address("tail barrier"), dtype=Int64)

    def factors(self, tile: Any) -> cute.Tensor:
        return cute.make_tensor(cute.recast_ptr(self.address("factors", tile), dtype=Float32), ROWS)

    def _column(self, name: str, index: Any) -> cute.Pointer:
        region = self.plan.columns(name)
        offset = region.start + index * region.pitch
        return self.tmem + (offset if isinstance(offset, int) else cute.assume(offset, divby=16))

    def _buffer(self, name: str, tile: Any, step: Int32) -> Any:
        channel = self.channel(name, tile)
        return tile * channel.stages + channel.slot(step)

    def s(self, tile: Any, step: Int32) -> cute.Tensor:
        return in_tmem(self._column("S", self._buffer("S", tile, step)), score_product(self.plan).c_layout(), Float32)

    def p(self, tile: Any, step: Int32) -> cute.Tensor:
        product, index = output_product(self.plan), self._buffer("P", tile, step)
        if self.plan.p_in_tmem:
            return in_tmem(self._column("P", index), product.a_tmem_layout(), product.dtype)
        return self.shared("P", index, product.a_layout())

    def o(self, tile: Any) -> cute.Tensor:
        return in_tmem(self._column("O", tile), output_product(self.plan).c_layout(), Float32)

    def channel(self, name: str, tile: Any = 0) -> Channel:
        rings = self.plan.rings
        place = [ring.name for ring in rings].index(name)
        stages = rings[place].stages
        before = sum(ring.copies * ring.stages for ring in rings[:place])
        barriers = cute.recast_ptr(self.address("barriers", before + tile * stages), dtype=Int64)
        if name == "factors":
            return Channel(barriers, stages, fenced=False)
        return Channel(barriers, stages, self.plan.ctas, fenced=name in ("S", "P", "O"))
