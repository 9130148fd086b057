"""Checks the arguments of a call over a cache, and names them as a kernel does. Nothing here reads from the device."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fmhatune.launch.call import DTYPES
from fmhatune.operations.forward import arguments as forward

_INTEGERS = (torch.int32, torch.int64)
_LARGEST_INT32 = 2**31 - 1


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _operands(q: Any, k_cache: Any, v_cache: Any, packed: bool) -> dict[str, Any]:
    if not (isinstance(q, Tensor) and q.ndim == 4 - packed):
        raise ValueError("q must be a tensor of (batch, seq, heads, hd), or with cu_seqlens_q of (total, heads, hd)")
    if not (isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor) and k_cache.ndim == v_cache.ndim == 4):
        layouts = "(batch, capacity, kv_heads, hd), or with page_table of (pages, page_size, kv_heads, hd)"
        raise ValueError(f"k_cache and v_cache must be tensors of {layouts}")
    k_shape, stored = k_cache.shape, k_cache.dtype
    if k_shape[3] != q.shape[-1] or k_shape[:3] != v_cache.shape[:3]:
        shapes = f"q {tuple(q.shape)}, k_cache {tuple(k_shape)}, v_cache {tuple(v_cache.shape)}"
        raise ValueError(f"the shapes do not agree: {shapes}")
    if not (q.dtype in forward.DTYPE_NAMES and stored == v_cache.dtype and stored in (q.dtype, DTYPES["fp8"])):
        allowed = "q must be bfloat16 or float16, and both caches of its type or float8_e4m3fn"
        raise ValueError(f"{allowed}, not {q.dtype}, {stored} and {v_cache.dtype}")
    return {"q": q.unsqueeze(0) if packed else q, "k": k_cache, "v": v_cache}


def _new_rows(k: Any, v: Any, operands: dict[str, Any], packed: bool) -> dict[str, Any]:
    q, k_cache, v_cache = operands["q"], operands["k"], operands["v"]
    like_q = all(isinstance(each, Tensor) and each.ndim == 4 - packed and each.dtype == q.dtype for each in (k, v))
    _require(like_q, "k and v must both be given, as tensors with the type and the number of dimensions of q")
    k, v = (k.unsqueeze(0), v.unsqueeze(0)) if packed else (k, v)
    rows = q.shape[:2] if packed else (q.shape[0], k.shape[1])
    if k.shape != (*rows, *k_cache.shape[2:]) or v.shape != (*rows, *v_cache.shape[2:]):
        wanted = " and ".join(str((*rows[packed:], *cache.shape[2:])) for cache in (k_cache, v_cache))
        raise ValueError(f"k and v must be of {wanted}, not {tuple(k.shape[packed:])} and {tuple(v.shape[packed:])}")
    _require(q.shape[1] or not k.shape[1], "k and v cannot be appended by a call that has no queries")
    return {"k_new": k, "v_new": v}


def _indices(name: str, given: Any, shape: str, rank: int, sequences: int | None) -> Tensor:
    """A tensor of lengths or page numbers as a kernel takes it. An int64 one costs a launch to convert."""
    if not (isinstance(given, Tensor) and given.dtype in _INTEGERS and given.ndim == rank):
        raise ValueError(f"{name} must be an int32 tensor of {shape}")
    if sequences is not None and given.shape[0] != sequences:
        raise ValueError(f"{name} is for {given.shape[0]} sequences, and q has {sequences}")
    words = given if given.dtype == torch.int32 else given.clamp(-1, _LARGEST_INT32).int()
    return words if words.stride(-1) == 1 else words.clone(memory_format=torch.contiguous_format)


def _lengths(cache_seqlens: Any, sequences: int, q: Tensor) -> Tensor:
    if isinstance(cache_seqlens, Tensor) or not isinstance(cache_seqlens, int | torch.SymInt | Integral):
        return _indices("cache_seqlens", cache_seqlens, "(batch,), or an int", 1, sequences)
    length: Any = cache_seqlens
    _require(0 <= length <= _LARGEST_INT32, "cache_seqlens must be 0 or more, and fit 32 bits")
    return q.new_full((sequences,), length, dtype=torch.int32)


def _scale(name: str, given: Any, kv_heads: int) -> dict[str, Any]:
    if not isinstance(given, Tensor):
        number: Any = 1.0 if given is None else given
        is_number = isinstance(number, int | float | Real) and 1e-38 < float(number) < 1e38
        _require(is_number, f"{name} must be a float32 tensor, or a finite number over 0")
        return {f"{name}_number": float(number)}
    if not (given.is_floating_point() and given.shape in ((), (1,), (kv_heads,))):
        raise ValueError(
            f"{name} must be a float32 tensor of ({kv_heads},), with a scale for each KV head, or a scalar"
        )
    return {name: given.detach().float().reshape(-1).contiguous(), f"{name}_number": 1.0}


def named_values(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    cache_seqlens: Any,
    page_table: Any,
    cu_seqlens_q: Any,
    k_scale: Any,
    v_scale: Any,
) -> dict[str, Any]:
    """The tensors of a call, and the numbers that stand for e4m3 scales, by their names in `cache_signature`."""
    packed = cu_seqlens_q is not None
    values = _operands(q, k_cache, v_cache, packed)
    sequences = q.shape[0]
    if packed:
        values["starts_q"] = _indices("cu_seqlens_q", cu_seqlens_q, "(sequences + 1,)", 1, None)
        sequences = cu_seqlens_q.shape[0] - 1
        _require(sequences >= 0, "cu_seqlens_q must start with a 0")
    if page_table is not None:
        values["page_table"] = _indices("page_table", page_table, "(batch, pages)", 2, sequences)
    elif k_cache.shape[0] != sequences:
        raise ValueError(f"with no page_table the cache needs a batch of {sequences}, and it has {k_cache.shape[0]}")
    if cache_seqlens is not None:
        values["lengths"] = _lengths(cache_seqlens, sequences, q)
    if k is not None or v is not None:
        _require(cache_seqlens is not None, "appending k and v needs cache_seqlens, to say where they go")
        values |= _new_rows(k, v, values, packed)
    if k_cache.dtype != q.dtype:
        values |= _scale("k_scale", k_scale, k_cache.shape[2]) | _scale("v_scale", v_scale, k_cache.shape[2])
    elif k_scale is not None or v_scale is not None:
        raise ValueError(f"k_scale and v_scale are for a float8_e4m3fn cache, and this one is {k_cache.dtype}")
    _require_together(values)
    return values


def _require_together(values: dict[str, Any]) -> None:
    device, needs_no_grad = values["q"].device, torch.is_grad_enabled()
    for value in values.values():
        if isinstance(value, Tensor):
            if value.device != device:
                raise ValueError(f"every tensor must be on the device of q, {device}, and one is on {value.device}")
            if needs_no_grad and value.requires_grad:
                raise ValueError("attention over a cache has no backward pass: call it under torch.no_grad()")


def checked_sinks(sinks: Any, q: Tensor) -> Tensor:
    if isinstance(sinks, Tensor):
        _require_together({"q": q, "sinks": sinks})
    return forward.checked_sinks(sinks, q)


def checked_longest(max_seqlen_q: Any) -> Any:
    whole = isinstance(max_seqlen_q, int | torch.SymInt | Integral)
    _require(max_seqlen_q is None or (whole and max_seqlen_q >= 0), "max_seqlen_q must be an int of 0 or more")
    return max_seqlen_q
