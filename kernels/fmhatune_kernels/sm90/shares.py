"""A consumer's share of each work tile, which its Q warp works out and leaves for it in shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from fmhatune_kernels.device.mask import Mask
from fmhatune_kernels.device.ptx import divide
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.sm90.plan import SHARE_SLOTS, Plan

NO_MORE = -1


class Share(NamedTuple):
    """One consumer's rows of a work tile. Its mask counts rows from the first of them, and keys from its own origin.

    The CTA steps through every KV tile that any of its consumers sees, and a consumer sits out those that it does not.
    """

    idle_steps: Int32  # between its last step of the previous work tile and its first of this one
    keys: Int32  # This and the two offsets are those of a `Mask`. After the CTA's last work tile it is `NO_MORE`.
    end_offset: Int32
    begin_offset: Int32
    row: Int32  # This and the next two are where its rows start in Q, O and the LSE.
    head: Int32
    batch: Int32
    end_row: Int32  # of their sequence, in those tensors

    @property
    def start(self) -> Coord:
        return Coord(self.row, self.head, self.batch)

    def mask(self, plan: Plan) -> Mask:
        spec = plan.spec
        begin_offset = self.begin_offset if spec.window else None
        end_offset = self.end_offset if spec.window or spec.causal else None
        return Mask(Int32(plan.warpgroup_rows - 1), 0, self.keys, begin_offset, end_offset, plan.config.tile_n)


def share_of(plan: Plan, mask: Mask, first_row: Int32, start: Coord, end_row: Int32) -> tuple[Share, Int32]:
    """A consumer's share of the work tile with this `mask`, and how many steps it sits out after its own.

    One whose rows are all past the end gets no keys, and so a single step.
    """
    keys = Int32(cutlass.select_(start.row < end_row, mask.keys, 0))
    end_offset, begin_offset = (
        Int32(0) if each is None else first_row + each for each in (mask.end_offset, mask.begin_offset)
    )
    share = Share(Int32(0), keys, end_offset, begin_offset, *start, end_row)
    kv_tiles, tile_n = share.mask(plan).kv_tiles, plan.config.tile_n
    unseen = cutlass.min(divide(cutlass.max(begin_offset, 0), tile_n), kv_tiles - 1) if plan.spec.window else Int32(0)
    shift = unseen * tile_n
    shifted = Share(mask.kv_tiles - kv_tiles, keys - shift, end_offset - shift, begin_offset - shift, *start, end_row)
    return shifted, unseen


@dataclass(frozen=True)
class ShareRing:
    """One consumer's shares, by work index. It needs no barrier of its own.

    The Q warp writes a share before it hands over the previous work tile's Q, so the consumer that has a Q may read
    that work tile's share and the next. The Q pipeline also keeps the Q warp from coming round to a slot in use.
    """

    words: cute.Pointer

    def _slot(self, work_index: Int32) -> cute.Tensor:
        size = len(Share._fields)
        return cute.make_tensor(self.words + cute.assume((work_index & (SHARE_SLOTS - 1)) * size, divby=size), size)

    def write(self, work_index: Int32, share: Share) -> None:
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            slot = self._slot(work_index)
            for word, value in enumerate(share):
                slot[word] = Int32(value)
        cute.arch.sync_warp()

    def read(self, work_index: Int32) -> Share:
        """Only the fields that are then used are loaded."""
        slot = self._slot(work_index)
        return Share._make(slot[word] for word in range(len(Share._fields)))
