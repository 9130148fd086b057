"""The QK and PV GEMMs, and the layouts that the DSL gives their operands. `tune inspect` shows the same ones."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers

from fmhatune_kernels.sm100.plan import ROWS

_INSTRUCTION_K = 16


def cta_group(ctas: int) -> Any:
    return tcgen05.CtaGroup.TWO if ctas == 2 else tcgen05.CtaGroup.ONE


@dataclass(frozen=True)
class Gemm:
    """The GEMM C[m, n] += A[m, k] B[n, k], with 128 rows in each of `ctas` CTAs. A pair splits B along n."""

    dtype: Any
    n: int
    k: int
    ctas: int
    a_in_tmem: bool
    b_transposed: bool

    @classmethod
    def qk(cls, dtype: Any, hd: int, tile_n: int, ctas: int) -> "Gemm":
        return cls(dtype, tile_n, hd, ctas, a_in_tmem=False, b_transposed=False)

    @classmethod
    def pv(cls, dtype: Any, hd_v: int, tile_n: int, ctas: int, p_in_tmem: bool) -> "Gemm":
        return cls(dtype, hd_v, tile_n, ctas, a_in_tmem=p_in_tmem, b_transposed=True)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return ROWS * self.ctas, self.n, self.k

    def mma(self) -> cute.TiledMma:
        b_major = OperandMajorMode.MN if self.b_transposed else OperandMajorMode.K
        source = tcgen05.OperandSource.TMEM if self.a_in_tmem else tcgen05.OperandSource.SMEM
        return blackwell_helpers.make_trivial_tiled_mma(
            self.dtype, self.dtype, OperandMajorMode.K, b_major, Float32, cta_group(self.ctas), self._shape[:2], source
        )

    def a_layout(self) -> cute.ComposedLayout:
        """A's layout in shared memory, as ((m, k within an instruction), 1, instruction)."""
        staged = blackwell_helpers.make_smem_layout_a(self.mma(), self._shape, self.dtype, 1)
        return cute.select(staged, mode=[0, 1, 2])

    def b_layout(self) -> cute.ComposedLayout:
        staged = blackwell_helpers.make_smem_layout_b(self.mma(), self._shape, self.dtype, 1)
        return cute.select(staged, mode=[0, 1, 2])

    def a_tmem_layout(self) -> cute.Layout:
        """A's layout in tensor memory. It counts elements, of which a column holds two."""
        mma = self.mma()
        return mma.make_fragment_A(mma.partition_shape_A((ROWS * self.ctas, self.k))).layout

    def c_layout(self) -> cute.Layout:
        mma = self.mma()
        return mma.make_fragment_C(mma.partition_shape_C(self._shape[:2])).layout

    def issue(
        self, c: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: Any, along_k: range | None = None
    ) -> None:
        """Issues the GEMM, or its part `along_k`. A whole warp calls it, and one thread issues."""
        mma = self.mma()
        a = a if self.a_in_tmem else mma.make_fragment_A(a)
        b = mma.make_fragment_B(b)
        starts = (along_k or range(self.k))[::_INSTRUCTION_K]
        for start in starts:
            mma.set(tcgen05.Field.ACCUMULATE, accumulate if start == starts[0] else True)
            cute.gemm(mma, c, a[None, None, start // _INSTRUCTION_K], b[None, None, start // _INSTRUCTION_K], c)


def as_matrix(operand: Any) -> Any:
    """A view of an operand's or an accumulator's tensor or layout that is indexed by (row, column)."""
    rows = cute.size(operand, mode=[0, 0])
    matrix = cute.composition(operand, cute.make_layout((rows, cute.size(operand) // rows)))
    return cute.coalesce(matrix, target_profile=(1, 1))


def in_smem(start: cute.Pointer, layout: cute.ComposedLayout, dtype: Any) -> cute.Tensor:
    """A tensor in shared memory. The swizzle goes with the pointer, since the hardware applies it to byte addresses."""
    return cute.make_tensor(cute.recast_ptr(start, layout.inner, dtype), layout.outer)


def in_tmem(column: cute.Pointer, layout: cute.Layout, dtype: Any) -> cute.Tensor:
    return cute.make_tensor(cute.recast_ptr(column, dtype=dtype), layout)
