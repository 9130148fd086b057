"""A warp's operands and accumulators for mma.sync, as blocks of 8 x 8.

Of each block a lane holds two neighbours in one row: the row is lane // 4, and the first column 2 * (lane % 4). An
operand's block is one register, and is indexed [outer][inner], where the GEMM sums over the inner blocks. An
accumulator is indexed [row block, column block, neighbour], with query rows first. With swapped operands the MMA
computes its transpose, so each of its blocks is transposed, and a lane's neighbours are two query rows.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from fmhatune_kernels.decode.cta import Cta
from fmhatune_kernels.decode.plan import LINE, Plan
from fmhatune_kernels.device.ptx import pack, ptx

BLOCK = 8
Operand = dict[tuple[int, int], Int32]

_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32 {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"  # noqa: E501
_FROM_E4M3 = """{
.reg .b16 low, high;
mov.b32 {low, high}, $2;
cvt.rn.f16x2.e4m3x2 $0, low;
cvt.rn.f16x2.e4m3x2 $1, high;
}"""
_EVEN_THEN_ODD_BYTES = 0x3120


@dataclass(frozen=True)
class Fragments:
    """Which rows and columns of an accumulator this lane holds. Its rows are numbered as its *own rows*."""

    plan: Plan
    lane: Int32

    @property
    def row_blocks(self) -> int:
        return self.plan.warp_rows // BLOCK

    @property
    def own_rows(self) -> int:
        return self.row_blocks * (2 if self.plan.config.swap else 1)

    @property
    def row_lane_bits(self) -> tuple[int, ...]:
        """Lanes that differ only in these bits hold the same rows."""
        return (4, 8, 16) if self.plan.config.swap else (1, 2)

    def own_row(self, row_block: int, neighbour: int) -> int:
        return 2 * row_block + neighbour if self.plan.config.swap else row_block

    def row(self, own_row: int) -> Int32:
        """The row among the warp's."""
        if self.plan.config.swap:
            return own_row // 2 * BLOCK + 2 * (self.lane & 3) + own_row % 2
        return own_row * BLOCK + (self.lane >> 2)

    def column_in_block(self, neighbour: int) -> Int32:
        return self.lane >> 2 if self.plan.config.swap else 2 * (self.lane & 3) + neighbour

    def o_column(self, block: int, neighbour: int) -> Int32:
        """From an e4m3 V, each pair of blocks has the even and the odd columns of 16."""
        if self.plan.spec.kv_dtype:
            return block // 2 * 2 * BLOCK + 2 * self.column_in_block(neighbour) + block % 2
        return block * BLOCK + self.column_in_block(neighbour)

    def q_column(self, block: int) -> Int32:
        """The first of the lane's two columns. An e4m3 K gives a lane four in a row, and Q must follow it."""
        if self.plan.spec.kv_dtype:
            return block // 2 * 2 * BLOCK + 4 * (self.lane & 3) + 2 * (block % 2)
        return block * BLOCK + 2 * (self.lane & 3)

    def accumulator(self, columns: int) -> cute.Tensor:
        zeros = cute.make_rmem_tensor((self.row_blocks, columns // BLOCK, 2), Float32)
        zeros.fill(0.0)
        return zeros

    def gemm(self, accumulator: cute.Tensor, rows: Operand, columns: Operand) -> None:
        """Adds the product of `rows` with the blocks that `columns` has, which cover 16 of the inner dimension."""
        swap = self.plan.config.swap
        wide, narrow = (columns, rows) if swap else (rows, columns)
        text = _MMA.format({"bf16": "bf16", "fp16": "f16"}[self.plan.gemm_dtype])
        for inner in sorted({inner for _, inner in columns})[::2]:
            for m, n in itertools.product(_outer(wide)[::2], _outer(narrow)):
                a = [wide[m + down, inner + along] for along in (0, 1) for down in (0, 1)]
                b = [narrow[n, inner + along] for along in (0, 1)]
                at = [(n, m + down, each) if swap else (m + down, n, each) for down in (0, 1) for each in (0, 1)]
                sums = ptx(text, [Float32] * 4, *a, *b, *(accumulator[index] for index in at))
                for index, value in zip(at, sums, strict=True):
                    accumulator[index] = value

    def as_operand(self, p: cute.Tensor) -> Operand:
        """P, rounded for the PV GEMM."""
        blocks = itertools.product(range(p.shape[0]), range(p.shape[1]))
        pairs = {block: pack(self.plan.gemm_dtype, p[(*block, 0)], p[(*block, 1)]) for block in blocks}
        if not self.plan.config.swap:
            return pairs
        transpose = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        return {block: ptx(transpose, [Int32], pair)[0] for block, pair in pairs.items()}


def _outer(operand: Operand) -> list[int]:
    return sorted({outer for outer, _ in operand})


def elements(accumulator: cute.Tensor) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, accumulator.shape)))


def _load_matrices(cta: Cta, item: Int32, key: Int32, chunk: int, keys_first: bool, transposed: bool) -> Operand:
    """Two chunks of 16 keys, indexed [key block][chunk] from 0. The order of the four is the one that the MMA wants."""
    lane = cute.arch.lane_idx()
    fast, slow = (lane >> 3) & 1, lane >> 4
    key_block, next_chunk = (fast, slow) if keys_first else (slow, fast)
    address = cta.chunk_address(item, key + key_block * BLOCK + (lane & 7), chunk // LINE, chunk % LINE + next_chunk)
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    order = [(fast, slow) if keys_first else (slow, fast) for slow in (0, 1) for fast in (0, 1)]
    return dict(zip(order, ptx(text, [Int32] * 4, address), strict=True))


def _widened(plan: Plan, word: Any, transposed: bool) -> list[Int32]:
    """A loaded register as the GEMM takes it: itself, or from e4m3 two registers of fp16.

    ldmatrix transposes pairs of bytes, so a register of V has two columns of two keys, and is first sorted by column.
    """
    if not plan.spec.kv_dtype:
        return [word]
    if transposed:
        word = ptx(f"prmt.b32 $0, $1, $1, {_EVEN_THEN_ODD_BYTES};", [Int32], word, pure=True)[0]
    return ptx(_FROM_E4M3, [Int32, Int32], word, pure=True)


def load_k(cta: Cta, item: Int32, first_key: Int32, key_block: int, chunk: int) -> Operand:
    """Two key blocks and two chunks of K, indexed [key block][column block]. Blocks count from the warp's first key."""
    plan = cta.plan
    words = _load_matrices(cta, item, first_key + key_block * BLOCK, chunk, plan.config.swap, transposed=False)
    return {
        (key_block + down, (chunk + along) * plan.chunk_elements // BLOCK + part): register
        for (down, along), word in words.items()
        for part, register in enumerate(_widened(plan, word, transposed=False))
    }


def load_v(cta: Cta, item: Int32, first_key: Int32, key_block: int, chunk: int) -> Operand:
    """Two key blocks and two chunks of V, indexed [column block][key block]."""
    plan = cta.plan
    at = (first_key + key_block * BLOCK, plan.k_chunks + chunk)
    words = _load_matrices(cta, item, *at, keys_first=not plan.config.swap, transposed=True)
    return {
        ((chunk + along) * plan.chunk_elements // BLOCK + part, key_block + down): register
        for (down, along), word in words.items()
        for part, register in enumerate(_widened(plan, word, transposed=True))
    }
