"""The GEMMs of a step, as `tcgen05.mma` instructions with the descriptors of the PTX manual.

One tile of Q, K, dO or dS in shared memory serves a GEMM that sums along its columns, and another that sums along its
rows. The two differ only in their descriptors.
"""

from typing import Any, NamedTuple

from cutlass import Int32, cute

from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.sm100.backward.cta import Cta
from fmhatune_kernels.sm100.backward.plan import PANEL, Pass
from fmhatune_kernels.sm100.plan import ELEMENT_BYTES, ROWS

_INSTRUCTION_K = 16
_ROW_BYTES = PANEL * ELEMENT_BYTES
_UNIT = 16  # A descriptor counts in units of so many bytes.
# A descriptor's upper word: the distance between groups of 8 rows, the format's version, and the 128-byte swizzle.
_UPPER_WORD = 8 * _ROW_BYTES // _UNIT | 1 << 14 | 2 << 29


class Operand(NamedTuple):
    """A or B: the name of its region and its pipeline. The GEMM sums along the rows of a `transposed` one."""

    region: str
    transposed: bool = False
    in_tmem: bool = False


class Gemm(NamedTuple):
    """C[m, n] += A[m, k] B[n, k], with 128 rows."""

    a: Operand
    b: Operand
    n: int
    k: int


def gemm_of(plan: Pass, result: str) -> Gemm:
    streamed = plan.streamed_rows
    ds, keys = Operand("ds", transposed=True), Operand("resident_score", transposed=True)
    p_factor, ds_factor = Operand("p", in_tmem=not plan.p_in_smem), Operand("ds", in_tmem=plan.ds_in_dp)
    return {
        "s": Gemm(Operand("resident_score"), Operand("streamed_score"), streamed, plan.spec.hd),
        "dp": Gemm(Operand("resident_value"), Operand("streamed_value"), streamed, plan.spec.head_size_v),
        "dv": Gemm(p_factor, Operand("streamed_value", transposed=True), plan.hd_v, streamed),
        "score_gradient": Gemm(ds_factor, Operand("streamed_score", transposed=True), plan.hd, streamed),
        "dq": Gemm(keys, ds, streamed, ROWS) if plan.config.dq_transposed else Gemm(ds, keys, plan.hd, ROWS),
    }[result]


def factor_pitch(plan: Pass, factor: str) -> int:
    """The columns of tensor memory from one softmax warpgroup's part of P or dS to the next one's.

    Inside S or dP each part lies at the start of its warpgroup's own columns, so no warp overwrites another's.
    """
    return plan.own_columns if factor == "ds" or plan.p_in_s else plan.own_columns // 2


def _instruction_descriptor(plan: Pass, gemm: Gemm) -> int:
    float32_sums, is_bf16 = 1 << 4, int(plan.spec.dtype == "bf16")
    types = float32_sums | is_bf16 << 7 | is_bf16 << 10
    return types | gemm.a.transposed << 15 | gemm.b.transposed << 16 | gemm.n // 8 << 17 | ROWS // 16 << 24


def _start(cta: Cta, operand: Operand, item: Int32) -> Int32:
    """An operand's address in tensor memory, or the lower word of its descriptor."""
    if operand.in_tmem:
        return cta.tmem_address(operand.region)
    rows, _ = cta.plan.tile_shape(operand.region)
    between_panels = rows * _ROW_BYTES // _UNIT if operand.transposed else 1
    return (cta.tile_address(operand.region, item) >> 4) + (between_panels << 16)


def _advance(plan: Pass, operand: Operand, k: int) -> int:
    """What takes `_start` to the instruction that begins at `k`."""
    if operand.in_tmem:
        warpgroup, column = divmod(k, plan.own_columns)
        return warpgroup * factor_pitch(plan, operand.region) + column // 2
    if operand.transposed:
        return k * _ROW_BYTES // _UNIT
    rows, _ = plan.tile_shape(operand.region)
    return (k // PANEL * rows * _ROW_BYTES + k % PANEL * ELEMENT_BYTES) // _UNIT


def issue(cta: Cta, result: str, items: list[Int32], accumulate: Any) -> None:
    """Issues a GEMM on these items of its operands' pipelines. A whole warp calls it, and one thread issues."""
    plan, gemm = cta.plan, gemm_of(cta.plan, result)
    lines = [".reg .pred add; .reg .b32 a, b, upper, shape; .reg .b64 a_smem, b_smem;", "setp.ne.b32 add, $3, 0;"]
    lines.append(f"mov.b32 upper, {_UPPER_WORD}; mov.b32 shape, {_instruction_descriptor(plan, gemm)};")
    for k in range(0, gemm.k, _INSTRUCTION_K):
        lines.append(f"add.s32 a, $1, {_advance(plan, gemm.a, k)}; mov.b64 a_smem, {{a, upper}};")
        lines.append(f"add.s32 b, $2, {_advance(plan, gemm.b, k)}; mov.b64 b_smem, {{b, upper}};")
        a = "[a]" if gemm.a.in_tmem else "a_smem"
        lines.append(f"tcgen05.mma.cta_group::1.kind::f16 [$0], {a}, b_smem, shape, {1 if k else 'add'};")
    starts = [_start(cta, operand, item) for operand, item in zip((gemm.a, gemm.b), items, strict=True)]
    with cute.arch.elect_one():
        ptx("\n".join(["{", *lines, "}"]), [], cta.tmem_address(result), *starts, Int32(accumulate))
