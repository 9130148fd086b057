"""A step of `generate`, with its mask left on the device. Nothing waits for the GPU, so a CUDA graph can replay it.

A static cache with no padding needs only its length. Any other mask of one query is a choice of keys, and the kernels
read just those, in place, as pages of one key each.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS
from fmhatune_kernels.problem import MAX_LENGTH, Window

_WIDEST = MAX_LENGTH - 1  # It hides no key, but selects the kernel that was tuned for a windowed layer.


class Step(NamedTuple):
    """The keys that each batch entry's queries see: its first `lengths`, in their own order or in that of `chosen`."""

    lengths: Tensor  # (batch,)
    chosen: Tensor | None = None  # (batch, keys)
    entry_starts: Tensor | None = None  # (batch, 1): the keys of one head in the entries before each


def step_seeing(seen: Tensor) -> Step:
    """The step of a single query, from (batch, keys) booleans."""
    batch, keys = seen.shape
    chosen = seen.to(torch.uint8).argsort(dim=1, descending=True, stable=True).int()
    entry_starts = keys * torch.arange(batch, dtype=torch.int32, device=seen.device)
    return Step(seen.sum(1, dtype=torch.int32), chosen, entry_starts[:, None])


def _in_pages_of_one(cache: Tensor) -> Tensor:
    """A (batch, keys, kv_heads, hd) cache as a pool in which key j of entry b is page `b * kv_heads * keys + j`.

    Transformers stores each head's keys together, so pages overlap, and those between two entries are never named.
    """
    batch, keys, kv_heads, hd = cache.shape
    pages = (batch - 1) * kv_heads * keys + keys
    return cache.transpose(1, 2).contiguous().as_strided((pages, 1, kv_heads, hd), (hd, hd, keys * hd, 1))


def _attend_to_pages(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    pages: Tensor,
    causal: bool,
    window: list[int] | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    options: dict[str, Any] = {"causal": causal, "window": window, "scale": scale, "softcap": softcap, "sinks": sinks}
    pools = _in_pages_of_one(k), _in_pages_of_one(v)
    o: Tensor = IMPLEMENTATIONS[name].attention.with_kvcache(
        q, *pools, cache_seqlens=lengths, page_table=pages, **options
    )
    return o


# A compiler may choose other strides for K and V, so the overlapping views are made where it cannot see them.
_attend_opaquely = torch.library.custom_op("fmhatune::attention_to_chosen_keys", _attend_to_pages, mutates_args=())
_attend_opaquely.register_fake(lambda name, q, k, v, *_: q.new_empty((*q.shape[:-1], v.shape[-1])))


def attend_in_step(name: str, q: Tensor, k: Tensor, v: Tensor, step: Step, options: dict[str, Any]) -> Any:
    """Attention of (batch, seq, heads, hd) queries over a layer's cache, which already holds their own keys."""
    if step.chosen is None or step.entry_starts is None:
        return IMPLEMENTATIONS[name].attention.with_kvcache(q, k, v, cache_seqlens=step.lengths, **options)
    window: Window | None = options["window"] and (_WIDEST, _WIDEST)  # The window has had its say in the choice.
    pages = torch.add(step.chosen, step.entry_starts, alpha=k.shape[2])
    attend = _attend_opaquely if torch.compiler.is_compiling() else _attend_to_pages
    others = (options[each] for each in ("scale", "softcap", "sinks"))
    return attend(name, q, k, v, step.lengths, pages, options["causal"], window and list(window), *others)
