"""Makes `attn_implementation="fmhatune"` work in Transformers 5."""

import os
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmhatune.errors import require_extra
from fmhatune.runtime.operator import Attention, load

_REFUSED = {
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "head_mask": "a head mask",
    "cache": "paged KV",
    "cu_seq_lens_q": "packed sequences",
}


class _Side(NamedTuple):
    """The real tokens of a padded batch: their (batch, row) indices, and where each sequence starts once packed."""

    places: tuple[Tensor, ...]
    starts: Tensor

    @classmethod
    def of(cls, real: Tensor) -> "_Side":
        return cls(real.nonzero(as_tuple=True), torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)).int())


class _Layout(NamedTuple):
    """What a mask says, worked out once for all the layers. A static cache holds more than `keys`."""

    causal: bool
    window: tuple[int, int] | None
    keys: int
    padded: tuple[_Side, _Side] | None


def _same(one: Any, other: Any) -> bool:
    """Whether two mask functions were made in the same way."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if hasattr(one, "__code__") and one.__code__ is getattr(other, "__code__", None):
        return _same(*(tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (one, other)))
    return type(one) is type(other) is int and one == other


def _kind(function: Any, local_size: int | None) -> tuple[bool, tuple[int, int] | None]:
    from transformers import masking_utils as masks

    if function is masks.causal_mask_function or function is masks.bidirectional_mask_function:
        return function is masks.causal_mask_function, None
    if local_size and _same(function, masks.sliding_window_causal_mask_function(local_size)):
        return True, (local_size - 1, 0)
    raise ValueError("fmhatune takes causal, sliding-window and padding masks, and this model or input needs another")


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    device: Any = None,
    **_: Any,
) -> Tensor | None:
    """Models pass on only a 4-D tensor untouched, so the layout rides on an empty one."""
    causal, window = _kind(mask_function, local_size)
    keys, padded = int(q_offset) + q_length - kv_offset if causal else kv_length, None
    if attention_mask is not None and not (real := attention_mask[:, kv_offset : kv_offset + keys].bool()).all():
        if window and (real.int().diff(prepend=real.new_zeros(batch_size, 1)) == 1).sum(1).max() > 1:
            raise ValueError("fmhatune takes no padding in the middle of a sequence under a sliding window")
        padded = _Side.of(real[:, -q_length:] if causal else real.new_ones(batch_size, q_length)), _Side.of(real)
    if attention_mask is not None and real.shape[1] != keys:
        raise ValueError(f"the attention mask covers {real.shape[1]} of the {keys} keys")
    if not (padded or window) and keys == kv_length:
        return None
    carrier = torch.empty(batch_size, 1, 1, 0, dtype=torch.bool, device=device)
    carrier.fmhatune = _Layout(causal, window, keys, padded)  # type: ignore[attr-defined]
    return carrier


def _forward(
    attend: Attention,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, what in _REFUSED.items():
        if others.get(name) is not None:
            raise ValueError(f"fmhatune does not support {what} ({name})")
    plain = _Layout(getattr(module, "is_causal", True) if is_causal is None else is_causal, None, key.shape[2], None)
    if (layout := plain if attention_mask is None else getattr(attention_mask, "fmhatune", None)) is None:
        raise ValueError("fmhatune does not support an arbitrary mask: give a 2-D mask of padding, or none")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2)[:, : layout.keys], value.transpose(1, 2)[:, : layout.keys]
    options = (layout.causal, scaling, layout.window, softcap)
    if layout.padded is None:
        return attend(q, k, v, *options, dropout=dropout), None
    (queries, keys), o = layout.padded, q.new_zeros(q.shape)
    packed = q[queries.places], k[keys.places], v[keys.places], queries.starts, keys.starts
    o[queries.places] = attend.varlen(*packed, q.shape[1], layout.keys, *options, dropout=dropout)
    return o, None


def register_transformers(table: str | os.PathLike[str] | None = None, name: str = "fmhatune") -> None:
    """After this, a model loaded with `attn_implementation=name` runs the table's kernels, or else the shipped ones."""
    require_extra("transformers", "transformers")
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, partial(_forward, Attention("") if table is None else load(table)))
    AttentionMaskInterface.register(name, _mask)
