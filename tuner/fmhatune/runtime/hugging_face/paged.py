"""Attention over the paged cache of Transformers' continuous batching.

A batch of decodes comes with a block table, and the kernel appends to the cache and reads it in place. For any other
batch Transformers writes the cache itself, and gathers each sequence's keys into a packed batch.
"""

from typing import Any

from torch import Tensor

from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS

# The keywords that a layer gets from continuous batching, in one release or another.
KEYWORDS = frozenset(
    {
        *("cache", "block_table", "k_cache", "v_cache", "read_index", "write_index"),
        *("max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args"),
    }
)


def window_of(module: Any, sliding_window: int | None) -> tuple[int, int] | None:
    """No mask comes with these calls. A layer that does not name its window still has its config's."""
    layer_types = getattr(module.config, "layer_types", None)
    if sliding_window is None and layer_types and layer_types[module.layer_idx] == "sliding_attention":
        sliding_window = module.config.sliding_window
    return (sliding_window - 1, 0) if sliding_window else None


def _consult_cache(module: Any, k: Tensor, v: Tensor, batch: dict[str, Any], sliding: bool) -> tuple[Tensor, Tensor]:
    """Does for Transformers 5.17 what later releases do before attention. Gives K and V, and updates `batch`."""
    cache, layer_type = batch["cache"], "sliding_attention" if sliding else "full_attention"
    batch["max_length_q"], batch["max_length_k"] = batch["max_seqlen_q"], batch["max_seqlen_k"]
    if isinstance(batch["cu_seq_lens_k"], dict):
        batch |= {name: batch[name][layer_type] for name in ("cu_seq_lens_k", "max_length_k")}
    if batch["block_table"] is None:
        by_head = (rows.transpose(0, 1).unsqueeze(0) for rows in (k, v))
        k, v = cache.update(*by_head, module.layer_idx, batch["read_index"], batch["write_index"])
        return k, v
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    batch["block_table"] = batch["block_table"][group]
    for name, slots in (("k_cache", cache.key_cache[layer]), ("v_cache", cache.value_cache[layer])):
        batch[name] = slots.unflatten(0, (-1, cache.block_size))
    return k, v


def attend_paged(
    name: str, module: Any, q: Tensor, k: Tensor, v: Tensor, batch: dict[str, Any], options: dict[str, Any]
) -> Any:
    """Attention of (total, heads, hd) queries. `batch` has the keywords that describe the sequences and the cache."""
    if batch.get("cache") is not None:
        k, v = _consult_cache(module, k, v, batch, sliding=options["window"] is not None)
    kernels, starts_q, starts_k = IMPLEMENTATIONS[name], batch["cu_seq_lens_q"].int(), batch["cu_seq_lens_k"].int()
    if batch["block_table"] is None:
        longest = int(batch["max_length_q"]), int(batch["max_length_k"])
        return kernels.packed((q, k, v), (starts_q, starts_k), longest, options)
    # Row i is the one query of sequence i. A row of padding has a length of -1 and no page, so nothing is written.
    cached = starts_k[1 : len(q) + 1] - starts_k[: len(q)] - 1
    layout = {"cache_seqlens": cached, "page_table": batch["block_table"][: len(q)]}
    q, k, v = q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)
    return kernels.attention.with_kvcache(q, batch["k_cache"], batch["v_cache"], k, v, **layout | options).squeeze(1)
