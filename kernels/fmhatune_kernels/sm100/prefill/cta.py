"""A CTA of the Blackwell prefill kernel, whose work tiles are the items in its ring."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.prefill.work import WorkRing, for_each_item
from fmhatune_kernels.sm100.cta import Cta
from fmhatune_kernels.sm100.plan import ROWS
from fmhatune_kernels.sm100.work_tiles import WorkTile


@dataclass(frozen=True)
class PrefillCta(Cta):
    """Where the forward kernel holds a work tile's place, this one holds its work index."""

    plan: Any  # a `PrefillPlan`
    params: Any  # the prefill kernels' `Params`

    @property
    def ring(self) -> WorkRing:
        return WorkRing(self.plan.dealing, self.smem_address("work ring"))

    def mask(self, work: Int32) -> Mask:
        return self.ring.mask(work, self.params.heads.by_group)

    def q_stage_start(self, work: Int32, q_stage: Any) -> Coord:
        """A Q stage's first row among its sequence's. The rows hold all the heads of a group."""
        return Coord(self.ring.first_row(work) + q_stage * ROWS, None, None)

    def for_each_work_tile(self, action: Callable[[WorkTile], None]) -> tuple[Int32, Int32]:
        def take(index: Int32, kv_tiles: Int32, first_step: Int32) -> None:
            action(WorkTile(index, index, first_step, kv_tiles))

        items, steps = for_each_item(self.ring, take)
        return items, steps
