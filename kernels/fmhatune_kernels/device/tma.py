"""Q, K, V and O as TMA sees them."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.device.sequences import Coord


class TmaTensor(NamedTuple):
    """A tensor's TMA atom, which holds its tensor map, and its coordinates as (seq, hd, heads, batch)."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    def partition(
        self, at: Coord, smem: cute.Tensor, column: Any = 0, rank: Any = 0, ctas: int = 1
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """The shared and the global operand of a TMA copy between `smem` and the box that starts at `at` and `column`.

        The first two modes of `smem` are the box's. Under multicast, this is the part that CTA `rank` of `ctas` copies.
        """
        from_corner = cute.domain_offset((at.row, column), self.coordinates[None, None, at.head, at.batch])
        box = cute.local_tile(from_corner, (cute.size(smem, mode=[0]), cute.size(smem, mode=[1])), (0, 0))
        smem_part, gmem_part = cpasync.tma_partition(
            self.atom, rank, cute.make_layout(ctas), cute.group_modes(smem, 0, 2), cute.group_modes(box, 0, 2)
        )
        return smem_part, gmem_part


def tma_view(tensor: cute.Tensor, padded_hd: int, clipped: bool) -> cute.Tensor:
    """A (batch, seq, heads, hd) tensor as (seq, hd, heads, batch), for its tensor map.

    Past each size TMA reads zeros and writes nothing, which handles ragged lengths and pads hd to `padded_hd`.

    A `clipped` view of a packed tensor has one long sequence for each row at which a real one might end. A real
    sequence is the last rows of such a one, so a store stops at its end. It is for stores only: part of the view lies
    before the tensor, and loads through it faulted on an H200 though their boxes did not.
    """
    batch, rows, heads, hd = tensor.shape
    batch_stride, row_stride, head_stride, _ = tensor.stride
    start = tensor.iterator
    if clipped:
        batch, batch_stride = rows + 1, row_stride
        address = start.toint() - Int64(rows) * row_stride * (tensor.element_type.width // 8)
        start = cute.make_ptr(tensor.element_type, address, cute.AddressSpace.gmem, assumed_align=16)
    shape = (rows, hd if hd == padded_hd else Int32(hd), heads, batch)
    return cute.make_tensor(start, cute.make_layout(shape, stride=(row_stride, 1, head_stride, batch_stride)))
