"""FlashAttention-3 through its public functions. Its package is built from source, so it is a peer where installed."""

from importlib import import_module
from typing import Any

import torch

MODULE = "flash_attn_interface"


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, **options: Any) -> Any:
    """Takes the keywords of `launch.function`, which gives only those that are set."""
    if lacking := [name for name in ("sinks", "k_scale") if name in options]:
        raise NotImplementedError(
            f"FlashAttention-3 takes no {'sinks' if 'sinks' in lacking else 'cache in fp8 alone'}"
        )
    package, lse = import_module(MODULE), options.pop("return_lse", False)
    options |= {"softmax_scale": scale, "window_size": options.pop("window", (-1, -1))}
    if "cache_seqlens" in options:
        options.pop("max_seqlen_k", None)
        return package.flash_attn_with_kvcache(q, k, v, return_softmax_lse=lse, **options)
    packed = "cu_seqlens_q" in options
    more_keys = k.shape[-3] > q.shape[-3]  # Then it may split them, by its own heuristic.
    function = package.flash_attn_varlen_func if packed else package.flash_attn_func
    return function(q, k, v, num_splits=0 if more_keys else 1, return_attn_probs=lse, **options)
