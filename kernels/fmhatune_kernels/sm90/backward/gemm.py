"""The WGMMA shapes of the backward pass, whose A may be transposed, and the ways by which P and dS reach them."""

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm90.backward.plan import Pass, swizzle_columns
from fmhatune_kernels.sm90.plan import ELEMENT_BYTES, MMA_ROWS


def make_mma(plan: Pass, n: int, a_path: str, a_major: OperandMajorMode, b_major: OperandMajorMode) -> cute.TiledMma:
    source = warpgroup.OperandSource.RMEM if a_path == "rmem" else warpgroup.OperandSource.SMEM
    shape = (MMA_ROWS, n, 16)
    return cute.make_tiled_mma(
        warpgroup.MmaF16BF16Op(element_type(plan.spec), Float32, shape, source, a_major, b_major)
    )


def transposed(tiles: cute.Tensor) -> cute.Tensor:
    """A view of (rows, columns, stages) as (columns, rows, stages)."""
    return cute.make_tensor(tiles.iterator, cute.select(tiles.layout, mode=[1, 0, 2]))


def pin(operand: cute.Tensor) -> None:
    """Keeps the writes of a 16-bit operand ahead of the `wgmma.fence` that follows. LLVM would sink them past it."""
    words = cute.recast_tensor(operand, Int32)
    for index in range(cute.size(words)):
        (words[index],) = ptx("mov.b32 $0, $1;", [Int32], words[index])


def held(value: Int32) -> Int32:
    """The value, kept in a register. ptxas would make it again at each use, but cannot see through a shuffle."""
    return Int32(cute.arch.shuffle_sync(value, cute.arch.lane_idx()))


class FactorStore:
    """Stores a warp's 16 rows of P or dS by `stmatrix`, from one address that is worked out once.

    A swizzle exchanges the 16-byte chunks of a row by an XOR, so a step along the row is an XOR with a constant.
    """

    def __init__(self, plan: Pass, region: cute.Pointer, warp: Int32) -> None:
        """`warp` counts the warps of all consumers."""
        self._row_bytes = swizzle_columns(plan.streamed_rows) * ELEMENT_BYTES
        self._block_bytes = plan.resident_rows * self._row_bytes  # of all rows, for one width of the swizzle
        self._buffer_bytes = plan.resident_rows * plan.streamed_rows * ELEMENT_BYTES
        lane = cute.arch.lane_idx()
        row_start = (warp * 16 + (lane & 15)) * self._row_bytes
        chunk = (lane >> 4) ^ ((row_start >> 7) & (self._row_bytes // 16 - 1))
        self._address = held(Int32(region.toint()) + row_start + chunk * 16)

    def store(self, factor: cute.Tensor, buffer: Int32) -> None:
        """WGMMA may read the values after a barrier."""
        words, start = cute.recast_tensor(factor, Int32), self._address + buffer * self._buffer_bytes
        for index in range(cute.size(words) // 4):
            block, in_row = divmod(32 * index, self._row_bytes)
            text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0+{block * self._block_bytes}], {{$1, $2, $3, $4}};"
            ptx(text, [], start ^ in_row, *(words[4 * index + word] for word in range(4)))
        cute.arch.fence_proxy("async.shared", space="cta")
