"""torch's `scaled_dot_product_attention`, with its layout, its broadcasting and its top-left causal mask."""

import math
from typing import Any

import torch
from torch import Tensor

from fmhatune.runtime.drop_in.common import in_use, padded, unpadded
from fmhatune.runtime.training import needs_gradients
from fmhatune_kernels.declaration import checked_flag


def _is_lower_right(mask: Any) -> bool:
    """Which of torch's two causal biases the mask is. Any other is refused."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # It takes seconds to import.

    if not isinstance(mask, CausalBias):
        raise ValueError("an arbitrary mask is not supported: attn_mask must be None, or one of torch's causal biases")
    return mask.variant == CausalVariant.LOWER_RIGHT


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    casts = not tensor.is_meta and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if casts and tensor.is_floating_point() else tensor


def _in_four_dimensions(operands: list[Tensor], enable_gqa: bool) -> tuple[list[Tensor], tuple[int, ...]]:
    """The operands as (batch, heads, seq, hd) with as many heads in V as in K, and the leading sizes of the output."""
    q, k, v = operands
    same_heads = enable_gqa or q.shape[:-2] == k.shape[:-2]
    if q.ndim == k.ndim == 4 and k.shape[:-2] == v.shape[:-2] and q.shape[0] == k.shape[0] and same_heads:
        return operands, q.shape[:-2]
    rank = max(each.ndim for each in operands)
    operands = [each[(None,) * (max(rank, 3) - each.ndim)] for each in operands]
    heads, k_heads, v_heads = (each.shape[-3] for each in operands)
    heads = max(k_heads, v_heads) if heads == 1 and not enable_gqa else heads
    if not all(each in (1, heads) or (enable_gqa and each and heads % each == 0) for each in (k_heads, v_heads)):
        rule = "divide those of query" if enable_gqa else "be 1 or those of query, unless enable_gqa is set"
        raise ValueError(f"the heads of key and value ({k_heads} and {v_heads}) must {rule} ({heads})")
    try:
        batch = torch.broadcast_shapes(*(each.shape[:-3] for each in operands))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise ValueError(f"the batch sizes do not agree: {', '.join(str(tuple(x.shape)) for x in (q, k, v))}") from None

    def widened(tensor: Tensor, wanted: int) -> Tensor:
        tensor = tensor if tensor.shape[-3] == wanted else tensor.repeat_interleave(wanted // tensor.shape[-3], -3)
        return tensor.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *tensor.shape[-3:])

    kv_heads = math.lcm(k_heads, v_heads)
    return list(map(widened, operands, (heads, kv_heads, kv_heads))), (*batch, heads) if rank > 2 else ()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention of (..., heads, seq, hd) tensors. Under `is_causal` query i sees keys 0 to i, whatever the lengths.

    Dropout is refused, and so is any `attn_mask` but the causal biases of `torch.nn.attention.bias`.
    """
    if not all(isinstance(each, Tensor) and each.ndim >= 2 for each in (query, key, value)):
        raise ValueError("query, key and value must be tensors of (..., heads, seq, hd)")
    if dropout_p:
        raise ValueError(f"dropout is not supported: dropout_p must be 0, not {dropout_p!r}")
    causal = top_left = checked_flag("is_causal", is_causal)
    seq, seq_k, window = query.shape[-2], key.shape[-2], None
    if attn_mask is not None:
        bias: Any = attn_mask
        causal, top_left = True, not _is_lower_right(bias)
        if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (seq, seq_k):
            raise ValueError(f"a causal bias must be for {seq} queries and {seq_k} keys, and cannot go with is_causal")
    if top_left and seq < seq_k == value.shape[-2]:
        key, value = key[..., :seq, :], value[..., :seq, :]
    elif top_left and seq > seq_k:
        causal, window = False, (-1, seq - seq_k)  # Our masks align to the last key.
    (q, k, v), leading = _in_four_dimensions([_autocast(each) for each in (query, key, value)], enable_gqa)
    q, k, v, scale = padded(q, k, v, scale)
    out = None
    if query.is_contiguous() and not needs_gradients(q, k, v):  # As in torch, the output is then contiguous too.
        out = q.new_empty((*q.shape[:-1], v.shape[-1])).transpose(1, 2)
    o = in_use()(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal, scale, window, out=out)
    o = unpadded(o, value).transpose(1, 2).reshape(*leading, seq, value.shape[-1])
    return o.contiguous() if query.is_contiguous() else o
