"""The attention function that Transformers' layers call. What it cannot compute exactly, it refuses."""

from typing import Any

import torch
from torch import Tensor

from fmhatune.runtime.hugging_face import paged
from fmhatune.runtime.hugging_face.decoding import attend_in_step
from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS
from fmhatune.runtime.hugging_face.layout import layout_of
from fmhatune.runtime.hugging_face.masks import Description, Mask, is_static
from fmhatune.runtime.hugging_face.refusals import Refusal
from fmhatune.runtime.hugging_face.training import attend_differentiably
from fmhatune.runtime.training import needs_gradients

# Models hand attention whatever keywords they were called with. These are known to leave its result alone.
_HARMLESS = frozenset(
    {
        *("position_ids", "cache_position", "seq_idx", "max_length_q", "max_length_k"),  # The mask has what they say.
        *("use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"),
        *("labels", "shift_labels", "num_items_in_batch", "token_type_ids", "deterministic"),
    }
)
_UNSUPPORTED = {
    "position_bias": "a position bias",
    "head_mask": "a head mask",
    "indices": "a sparse selection of keys",
    "block_indices": "a sparse selection of keys",
}


def _check_keywords(dropout: float, output_attentions: bool | None, others: dict[str, Any]) -> None:
    if dropout:
        raise ValueError("dropout is not supported: call eval() on the model")
    if output_attentions:
        raise ValueError("output_attentions needs the matrix of probabilities, which the kernels never store")
    for name, value in others.items():
        if value is None or name in _HARMLESS or (name in paged.KEYWORDS and "write_index" in others):
            continue
        if name in _UNSUPPORTED:
            raise ValueError(f"it needs {_UNSUPPORTED[name]} ({name})")
        raise ValueError(f"the keyword {name} is unknown, and might change the result")


def _description(mask: Any, q: Tensor, k: Tensor, causal: bool, sliding_window: int | None) -> Description:
    """A mask decides. Only where the model gave none does its word on causality count."""
    if mask is None:
        if sliding_window and sliding_window < k.shape[1]:
            raise ValueError("it gives a sliding_window but no mask")
        return Description(causal, None)
    if not isinstance(mask, Mask) or mask.description is None:
        raise ValueError("an arbitrary mask is not supported, whether the model or its caller made it")
    hides_nothing = is_static(mask.description, None) and not (mask.description.causal or mask.description.window)
    if not hides_nothing and (mask.shape[2] != q.shape[1] or mask.shape[3] != k.shape[1]):
        raise ValueError(f"its mask of {tuple(mask.shape)} is not for {q.shape[1]} queries and {k.shape[1]} keys")
    return mask.description


def _documents(starts_q: Tensor | None, starts_k: Tensor | None) -> Tensor | None:
    """Both cumulative lengths, stacked on the CPU."""
    if starts_q is None and starts_k is None:
        return None
    if starts_q is None or starts_k is None or starts_q.ndim != 1 or starts_q.shape != starts_k.shape:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must both be given, as vectors of one length")
    return torch.stack([starts_q, starts_k]).long().cpu()


def _attend(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    documents: Tensor | None,
    causal: bool,
    window: list[int] | None,
    spans: Tensor | None,
    real: Tensor | None,
    first_query: Tensor | None,
) -> Tensor:
    """Attention under the `Description` that the last five arguments make up. A query that is left out gives 0."""
    kernels = IMPLEMENTATIONS[name]
    mask = Description(causal, (window[0], window[1]) if window else None, spans, real, first_query)
    layout = layout_of(mask, documents, (q.shape[0], q.shape[1], k.shape[1]), q.device)
    options: dict[str, Any] = {"causal": layout.causal, "window": layout.window}
    options |= {"scale": scale, "softcap": softcap, "sinks": sinks}
    if layout.packed is None:
        o: Tensor = kernels.dense(q, k[:, layout.keys], v[:, layout.keys], options)
        return o
    queries, keys = layout.packed
    tensors = q[queries.places], k[keys.places], v[keys.places]
    o = _new_output(q, v).zero_()
    o[queries.places] = kernels.packed(tensors, (queries.starts, keys.starts), (queries.longest, keys.longest), options)
    return o


def _new_output(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _attend_or_refuse(*arguments: Any) -> Tensor:
    try:
        return _attend(*arguments)
    except ValueError as error:
        raise Refusal(str(error)) from None


# The choice of kernel depends on a mask's values, which torch.compile cannot trace and a CUDA graph cannot replay.
_attend_opaquely = torch.library.custom_op(
    "fmhatune::masked_attention",
    _attend_or_refuse,
    mutates_args=(),
    schema=torch.library.infer_schema(_attend, mutates_args=()),
    tags=(torch.Tag.cudagraph_unsafe,),
)
_attend_opaquely.register_fake(lambda name, q, k, v, *_: _new_output(q, v))


def forward(
    name: str,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, seq, hd) tensors, and gives (batch, seq, heads, hd) with no attention probabilities."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    try:
        _check_keywords(dropout, output_attentions, others)
        if "write_index" in others:  # continuous batching
            if attention_mask is not None:
                raise ValueError("it makes a mask of its own for continuous batching")
            options |= {"causal": True, "window": paged.window_of(module, sliding_window)}
            batch = {**others, "cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
            return paged.attend_paged(name, module, q[0], k[0], v[0], batch, options).unsqueeze(0), None
        mask = _description(attention_mask, q, k, bool(causal), sliding_window)
        documents = _documents(cu_seq_lens_q, cu_seq_lens_k)
        if mask.step is not None:
            if documents is not None:
                raise ValueError("cu_seq_lens_q and cu_seq_lens_k cannot go with earlier keys in a cache")
            options |= {"causal": mask.causal, "window": mask.window}
            return attend_in_step(name, q, k, v, mask.step, options), None
    except ValueError as error:
        raise Refusal(str(error)) from None
    opaque = torch.compiler.is_compiling() and not is_static(mask, documents)
    if opaque and needs_gradients(q, k, v, s_aux):
        return attend_differentiably(name, q, k, v, scaling, softcap, s_aux, documents, mask), None
    attend = _attend_opaquely if opaque else _attend_or_refuse
    return attend(name, q, k, v, scaling, softcap, s_aux, documents, *mask[:-1]), None
