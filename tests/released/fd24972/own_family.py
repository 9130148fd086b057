"""A user's generator with `extras=True`, as written against release fd24972. A warp takes one query."""

import math
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.family import Family, Illegal, Knob
from fmhatune_kernels.problem import Spec

WARP = 32


@dataclass(frozen=True)
class Plan:
    spec: Spec
    warps: int
    smem_bytes: int = 0
    tmem_columns: int = 0


def plan(spec, config):
    if spec.hd % WARP:
        raise Illegal("head size: each lane needs the same share", f"hd {spec.hd}")
    return Plan(spec, config["warps"])


@cute.jit
def attend(spec: cutlass.Constexpr, q, k, v, o, begin: Int32, end: Int32, scale: Float32, cap: Float32):
    lane, width = cute.arch.lane_idx(), spec.hd // WARP
    mine = [lane + WARP * i for i in range(width)]
    query, out = [Float32(q[column]) for column in mine], cute.make_rmem_tensor(width, Float32)
    out.fill(0)
    peak, total = Float32(-3e38), Float32(0)
    for key in cutlass.range(begin, end, unroll=1):
        score = scale * cute.arch.warp_reduction_sum(sum([query[i] * Float32(k[key, mine[i]]) for i in range(width)]))
        if cutlass.const_expr(spec.softcap):
            x = score / cap
            large = 1.0 - 2.0 / (cute.math.exp(2 * x, fastmath=True) + 1.0)
            score = cap * Float32(cutlass.select_(x * x < 1e-3, x * (1.0 - x * x / 3), large))
        higher = cute.arch.fmax(peak, score)
        factor, weight = cute.math.exp(peak - higher, fastmath=True), cute.math.exp(score - higher, fastmath=True)
        for i in cutlass.range_constexpr(width):
            out[i] = out[i] * factor + weight * Float32(v[key, mine[i]])
        peak, total = higher, total * factor + weight
    for i in cutlass.range_constexpr(width):
        o[mine[i]] = (out[i] / cute.arch.fmax(total, 1.0)).to(o.element_type)
    return peak + cute.math.log2(total, fastmath=True) * math.log(2)


def generate(plan):
    spec = plan.spec

    @cute.kernel
    def kernel(given: Given):
        q, k, v, o, lse, scale, store_lse, _, left, right, softcap, starts_q, starts_k = given
        block, head, batch = cute.arch.block_idx()
        row, kv_head = block * plan.warps + cute.arch.thread_idx()[0] // WARP, head // (q.shape[2] // k.shape[2])
        if row < q.shape[1]:
            first_key, end_key, end_row = Int32(0), Int32(k.shape[1]), Int32(q.shape[1])
            if cutlass.const_expr(spec.varlen):
                sequence = Int32(0)
                while starts_q[sequence + 1] <= row:
                    sequence += 1
                first_key, end_key, end_row = starts_k[sequence], starts_k[sequence + 1], starts_q[sequence + 1]
            faced, cap = end_key - end_row + row, Float32(1)
            if cutlass.const_expr(spec.has_extras):
                first_key, cap = cutlass.max(first_key, faced - left), softcap
                end_key = cutlass.min(end_key, faced + right + 1)
            elif cutlass.const_expr(spec.causal):
                end_key = faced + 1
            here, there = (batch, row, head, None), (batch, None, kv_head, None)
            value = attend(spec, q[here], k[there], v[there], o[here], first_key, end_key, scale, cap)
            if (store_lse != 0) & (cute.arch.lane_idx() == 0):
                lse[batch, head, row] = value

    def launch(given, stream):
        grid = (cute.ceil_div(given.q.shape[1], plan.warps), given.q.shape[2], given.q.shape[0])
        kernel(given).launch(grid=grid, block=(plan.warps * WARP, 1, 1), stream=stream)

    return entry_point(spec, launch)


FAMILY = Family(
    "sm90",
    "sm_90a",
    (Knob("warps", (4, 8), "Queries per thread block"),),
    lambda spec: {"warps": 4},
    plan,
    generate,
    (),
    extras=True,
)
