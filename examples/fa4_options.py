"""Tunes the flash-attn-4 package's own options: `tune fmha --hd 64 --seq 4096 --family examples/fa4_options.py`.

Then `tune bench --hd 64 --seq 4096 --peer examples/fa4_options.py` races its best beside ours. A knob at "auto" or 0
leaves that option to the package.
"""

import os
from typing import Any

os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # It is read on import, and `precompile` needs it.

import torch
from flash_attn.cute import flash_attn_func
from flash_attn.cute.config import FwdHeuristicInputs, derive_fwd_config, select_fwd_config

from fmhatune import Launcher
from fmhatune_kernels.family import Config, Illegal, Knob
from fmhatune_kernels.problem import Spec

SWITCH = {"auto": None, "off": False, "on": True}


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    card: tuple[int, int] | None = None,
    **knobs: Any,
) -> Any:
    """FlashAttention-4 with some fields of its `FwdConfig` changed. `card` is the architecture and the SMs."""
    if card is None:
        found = torch.cuda.get_device_properties(q.device)
        card = 10 * found.major + found.minor, found.multi_processor_count
    (batch, seq, heads, hd), (_, seq_k, kv_heads, hd_v) = q.shape, v.shape
    sizes = (hd, hd_v, heads, kv_heads, batch, batch * seq, batch * seq_k, seq, seq_k)
    inputs = FwdHeuristicInputs(*card, str(q.dtype), *sizes, causal=causal, has_lse=return_lse, requested_num_splits=1)
    changes = {name: SWITCH.get(value, value) for name, value in knobs.items() if value not in ("auto", 0)}
    config = derive_fwd_config(select_fwd_config(inputs), inputs, **changes)
    o, lse = flash_attn_func(q, k, v, softmax_scale=scale, causal=causal, return_lse=return_lse, config=config)
    return (o, lse) if return_lse else o


def precompile(*operands: torch.Tensor, arch: str, sm_count: int, **options: Any) -> None:
    """On fake tensors the package compiles into its cache and launches nothing, so the cores can share that work."""
    os.environ.update(FLASH_ATTENTION_ARCH=arch, FLASH_ATTENTION_NUM_SMS=str(sm_count))
    attention(*operands, card=(int(arch.removeprefix("sm")), sm_count), **options)


def fits_hopper(spec: Spec, config: Config) -> None:
    tile_m, tile_n = config["tile_m"], config["tile_n"]
    p_tile = tile_m * tile_n if config["mma_pv_is_rs"] == "off" else 0
    if bool(tile_m) != bool(tile_n):
        raise Illegal("tiles: the package chooses both or neither", f"{tile_m} x {tile_n}")
    if (needed := 2 * (spec.hd * tile_m + 2 * (spec.hd + spec.head_size_v) * tile_n + p_tile)) > 226 * 1024:
        raise Illegal("shared memory: Q, P and two stages of K and V do not fit", f"{needed} bytes")


def launcher(arch: str, knobs: tuple[Knob, ...], check: Any = None) -> Launcher:
    return Launcher(
        attention,
        knobs,
        default={knob.name: knob.values[0] for knob in knobs},
        features={"causal", "kv_heads", "seq_k", "hd_v", "lse", "scale", "strides"},
        compiled_in={"kv_heads", "lse"} | (set() if arch == "sm90" else {"seq"}),  # Lengths choose Blackwell's kernel.
        check=check,
        arch=arch,
        packages=("flash-attn-4",),
        precompile=precompile,
    )


HOPPER = (
    Knob("tile_m", (0, 128, 192), "Queries per CTA"),
    Knob("tile_n", (0, 64, 80, 96, 128, 144, 160, 176, 192), "Keys per turn of the loop"),
    Knob("mma_pv_is_rs", ("auto", "off"), "P stays in registers"),
    Knob("intra_wg_overlap", ("auto", "off"), "A warpgroup's softmax overlaps its own GEMMs"),
)
BLACKWELL = (
    Knob("q_stage", (0, 1, 2), "Tiles of queries per CTA"),
    Knob("use_2cta_instrs", ("auto", "off"), "Two CTAs share each GEMM"),
    Knob("is_static_persistent", ("auto", "off"), "A CTA takes several tiles"),
    Knob("ex2_emu_freq", (0, 8, 10, 12, 16, 32), "How seldom an exponential is a polynomial"),
)
FAMILIES = (launcher("sm90", HOPPER, fits_hopper), launcher("sm100", BLACKWELL), launcher("sm103", BLACKWELL))
