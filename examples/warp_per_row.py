"""A small attention kernel of your own: `tune fmha --hd 64 --seq 512 --family examples/warp_per_row.py`.

A warp takes one query, and each lane a slice of the head. It uses no tensor cores, so it is slow.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.family import Config, Family, Illegal, Knob
from fmhatune_kernels.problem import Spec

WARP = 32


@dataclass(frozen=True)
class Plan:
    spec: Spec
    warps: int
    unroll: int
    smem_bytes: int = 0
    tmem_columns: int = 0


def plan(spec: Spec, config: Config) -> Plan:
    if spec.hd % WARP:
        raise Illegal("head size: each lane needs the same share", f"hd {spec.hd}")
    if int(config["unroll"]) * spec.hd > 512:
        raise Illegal("registers: too many keys at once", f"unroll {config['unroll']} at hd {spec.hd}")
    return Plan(spec, int(config["warps"]), int(config["unroll"]))


@cute.jit
def attend(plan: cutlass.Constexpr, q: Any, k: Any, v: Any, o: Any, keys: Int32, scale: Float32) -> Float32:
    """One query, `q`, over the first `keys` of a head. Returns the log-sum-exp."""
    lane, width = cute.arch.lane_idx(), plan.spec.hd // WARP
    mine = [lane + WARP * i for i in range(width)]
    query, out = [Float32(q[column]) for column in mine], cute.make_rmem_tensor(width, Float32)
    out.fill(0)
    peak, total = Float32(-3e38), Float32(0)
    for key in cutlass.range(keys, unroll=plan.unroll):
        score = scale * cute.arch.warp_reduction_sum(sum([query[i] * Float32(k[key, mine[i]]) for i in range(width)]))
        higher = cute.arch.fmax(peak, score)
        factor, weight = cute.math.exp(peak - higher, fastmath=True), cute.math.exp(score - higher, fastmath=True)
        for i in cutlass.range_constexpr(width):
            out[i] = out[i] * factor + weight * Float32(v[key, mine[i]])
        peak, total = higher, total * factor + weight
    for i in cutlass.range_constexpr(width):
        o[mine[i]] = (out[i] / cute.arch.fmax(total, 1.0)).to(o.element_type)
    return peak + cute.math.log2(total, fastmath=True) * math.log(2)


def generate(plan: Plan, attend: Any = attend) -> Any:
    @cute.kernel
    def kernel(q: Any, k: Any, v: Any, o: Any, lse: Any, scale: Float32, store_lse: Int32) -> None:
        block, head, batch = cute.arch.block_idx()
        row, kv_head = block * plan.warps + cute.arch.thread_idx()[0] // WARP, head // (q.shape[2] // k.shape[2])
        keys = cutlass.max(k.shape[1] - (q.shape[1] - 1 - row) * plan.spec.causal, 0)
        if row < q.shape[1]:
            here, there = (batch, row, head, None), (batch, None, kv_head, None)
            value = attend(plan, q[here], k[there], v[there], o[here], keys, scale)
            if (store_lse != 0) & (cute.arch.lane_idx() == 0):
                lse[batch, head, row] = value

    @cute.jit
    def fwd(
        q: Any, k: Any, v: Any, o: Any, lse: Any, scale: Float32, store_lse: Int32, sms: Int32, stream: Any
    ) -> None:
        grid = (cute.ceil_div(q.shape[1], plan.warps), q.shape[2], q.shape[0])
        kernel(q, k, v, o, lse, scale, store_lse).launch(grid=grid, block=(plan.warps * WARP, 1, 1), stream=stream)

    return fwd


FAMILY = Family(
    arch="sm90",
    target="sm_90a",
    knobs=(
        Knob("warps", (2, 4, 8), "Queries per thread block"),
        Knob("unroll", (1, 2, 4), "Keys per turn of the loop"),
    ),
    default=lambda spec: {"warps": 4, "unroll": 2},
    plan=plan,
    generate=generate,
    sources=(),  # Other files that decide the code. This one counts already.
)
