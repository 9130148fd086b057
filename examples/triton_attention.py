"""Attention in Triton, with knobs: `tune fmha --hd 64 --seq 4096 --family examples/triton_attention.py`.

`attention` is also a function that anybody may call or race: `--peer examples/triton_attention.py:attention`.
"""

import math

import torch
import triton
import triton.language as tl

from fmhatune import Launcher
from fmhatune_kernels.family import Config, Illegal, Knob
from fmhatune_kernels.problem import Spec

SMEM_BYTES = 227 * 1024


@triton.jit(do_not_specialize=["seq", "heads", "group"])
def kernel(
    q, k, v, o, seq, heads, group, scale, CAUSAL: tl.constexpr, HD: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    """A program takes M queries of one head through all the keys that they see, N at a time."""
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * M  # Under a causal mask, the longest go first.
    head, tokens_before = tl.program_id(1), tl.program_id(2).to(tl.int64) * seq
    rows, columns, kv_heads = first_row + tl.arange(0, M), tl.arange(0, HD), heads // group
    own = ((tokens_before + rows[:, None]) * heads + head) * HD + columns
    queries = tl.load(q + own, rows[:, None] < seq, 0.0)
    peak, total, out = tl.full([M], -math.inf, tl.float32), tl.zeros([M], tl.float32), tl.zeros([M, HD], tl.float32)
    for first_key in range(0, tl.minimum(first_row + M, seq) if CAUSAL else seq, N):
        keys = first_key + tl.arange(0, N)
        at = ((tokens_before + keys[:, None]) * kv_heads + head // group) * HD + columns
        scores = tl.dot(queries, tl.trans(tl.load(k + at, keys[:, None] < seq, 0.0)))
        scores = tl.where(keys[None, :] <= (rows[:, None] if CAUSAL else seq - 1), scores, -math.inf)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, factor = tl.exp2((scores - higher[:, None]) * scale), tl.exp2((peak - higher) * scale)
        values = tl.load(v + at, keys[:, None] < seq, 0.0)
        out = tl.dot(weights.to(values.dtype), values, out * factor[:, None])
        peak, total = higher, total * factor + tl.sum(weights, 1)
    tl.store(o + own, (out / total[:, None]).to(queries.dtype), rows[:, None] < seq)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    tile_m: int = 128,
    tile_n: int = 64,
    warps: int = 8,
    stages: int = 2,
) -> torch.Tensor:
    """Self-attention of contiguous (batch, seq, heads, hd) tensors. K and V may have fewer heads."""
    (batch, seq, heads, hd), o = q.shape, torch.empty_like(q)
    base_2_scale = (scale or hd**-0.5) * math.log2(math.e)
    arguments = (q, k, v, o, seq, heads, heads // k.shape[2], base_2_scale, causal, hd, tile_m, tile_n)
    kernel[triton.cdiv(seq, tile_m), heads, batch](*arguments, num_warps=warps, num_stages=stages)
    return o


def check(spec: Spec, config: Config) -> None:
    if spec.hd not in (16, 32, 64, 128, 256):
        raise Illegal("head size: Triton's blocks are powers of two", f"hd {spec.hd}")
    if (needed := 2 * spec.hd * (config["tile_m"] + 2 * config["stages"] * config["tile_n"])) > SMEM_BYTES:
        raise Illegal("shared memory: Q and the stages of K and V do not fit", f"{needed} bytes")


FAMILY = Launcher(
    attention,
    knobs=(
        Knob("tile_m", (64, 128), "Queries per program"),
        Knob("tile_n", (32, 64, 128), "Keys per turn of the loop"),
        Knob("warps", (4, 8), "Warps per program"),
        Knob("stages", (2, 3, 4), "Tiles of K and V in flight"),
    ),
    default={"tile_m": 128, "tile_n": 64, "warps": 8, "stages": 2},
    features={"causal", "kv_heads", "scale"},  # It lacks the LSE, other strides, and keys of another length.
    check=check,
    packages=("triton",),
)
