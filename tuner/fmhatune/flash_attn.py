"""The three main functions of flash-attn 2, with its arguments, defaults and return values, on fmhatune's kernels.

Dropout, ALiBi, rotary embeddings and left padding are refused by name.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fmhatune.operations.forward.arguments import packing_of, require_tensors
from fmhatune.runtime.drop_in.common import in_use, padded, unpadded

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def _refuse(dropout_p: float = 0.0, **tensors: Tensor | None) -> None:
    if dropout_p:
        raise ValueError(f"dropout is not supported: dropout_p must be 0, not {dropout_p!r}")
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ValueError(f"{name} is not supported: it must be None")


def _masks(causal: bool, window_size: Any, softcap: Any) -> dict[str, Any]:
    """Our keywords for these. To flash-attn, any negative side is no limit, and any negative cap is none."""
    if isinstance(window_size, tuple | list):
        window_size = tuple([-1 if isinstance(side, int) and side < 0 else side for side in window_size])
    uncapped = isinstance(softcap, int | float) and softcap <= 0
    window = None if window_size == (-1, -1) else window_size
    return {"causal": causal, "window": window, "softcap": None if uncapped else softcap}


def _returned(answer: Any, v: Tensor, return_attn_probs: bool) -> Any:
    """With no dropout, flash-attn's probabilities are an empty tensor too."""
    if not return_attn_probs:
        return unpadded(answer, v)
    o, lse = answer
    return unpadded(o, v), lse, o.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`fmhatune.attention`. With `return_attn_probs` it gives O, the LSE and an empty tensor."""
    _refuse(dropout_p, alibi_slopes=alibi_slopes)
    require_tensors(q, k, v)
    q, k, wide_v, scale = padded(q, k, v, softmax_scale)
    options = {"scale": scale, "return_lse": return_attn_probs, **_masks(causal, window_size, softcap)}
    return _returned(in_use()(q, k, wide_v, deterministic=deterministic, **options), v, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`fmhatune.attention_varlen`. With a `block_table`, K and V are pools of pages, and there is no backward pass."""
    _refuse(dropout_p, alibi_slopes=alibi_slopes)
    options = {"return_lse": return_attn_probs, **_masks(causal, window_size, softcap)}
    packing = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is None:
        require_tensors(q, k, v, packed=True)
        q, k, wide_v, scale = padded(q, k, v, softmax_scale)
        answer = in_use().varlen(q, k, wide_v, *packing, scale=scale, deterministic=deterministic, **options)
    else:
        packing_of(q, *packing)
        options |= {"cache_seqlens": cu_seqlens_k.diff(), "page_table": block_table, "scale": softmax_scale}
        answer = in_use().with_kvcache(q, k, v, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, **options)
    return _returned(answer, v, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`fmhatune.attention_with_kvcache`. The kernel chooses how to split the keys, whatever `num_splits` is."""
    _refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_leftpad=cache_leftpad, alibi_slopes=alibi_slopes)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx cannot go with block_table")
        if not (isinstance(cache_batch_idx, Tensor) and cache_batch_idx.ndim == 1):
            raise ValueError("cache_batch_idx must be an int32 tensor of (batch,)")
        block_table = cache_batch_idx.unsqueeze(1)  # Each row of the cache is one page.
    elif block_table is None:
        require_tensors(q, k_cache, v_cache)
        if k_cache.shape[0] > q.shape[0]:
            k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    options = {"scale": softmax_scale, "return_lse": return_softmax_lse, **_masks(causal, window_size, softcap)}
    return in_use().with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=cache_seqlens, page_table=block_table, **options
    )
