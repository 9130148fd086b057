"""Answers a model's request for an attention mask with a description of it, in place of a (queries, keys) matrix.

Nothing here branches on a tensor's values, so torch.compile can trace it. Nothing is refused here either, since a
model may build a mask that none of its layers uses.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from fmhatune.runtime.hugging_face.decoding import Step, step_seeing
from fmhatune.runtime.hugging_face.kernels import Kernels
from fmhatune.runtime.hugging_face.refusals import OwnAttention
from fmhatune_kernels.problem import Window

MaskFunction = Callable[..., Tensor]  # Whether a query sees a key, from (batch, head, query, key) indices.

_PAIRS_AT_ONCE = 2**26
_COPIES = (Tensor.to, Tensor.contiguous, Tensor.clone, Tensor.detach)
_SIZES = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__)
# What torch.compile asks about an input, without reading its values.
_LAYOUT_QUESTIONS = re.compile(r"_?(is|has)_\w+|stride|element_size|storage_offset|untyped_storage")


class Description(NamedTuple):
    """Which keys each query sees. Its tensors are on the CPU, unless it has a `step`, which then says it all.

    With `spans`, `causal` and `window` are only what the model seemed to ask for, and so the kernel to try first.
    """

    causal: bool
    window: Window | None
    spans: Tensor | None = None  # (2, batch, queries): the first key seen, or -1 if there are gaps, and how many
    real: Tensor | None = None  # (batch, keys): 1 for a token, 0 for padding, -1 past the end of the user's mask
    first_query: Tensor | None = None  # the key at the first query's position, if the last query's is not the last key
    step: Step | None = None


def is_static(mask: Description, documents: Tensor | None) -> bool:
    """Whether causality and the window say it all, so that no tensor's values need to be read."""
    return all(part is None for part in (mask.spans, mask.real, mask.first_query, mask.step, documents))


class Mask(Tensor):
    """A description in the guise of a (batch, 1, queries, keys) tensor, which is all that models will pass on.

    It has no values. So a model that computes with it is stopped, where it would otherwise run unmasked.
    """

    description: Description | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _COPIES and isinstance(args[0], Mask):
            return args[0]
        if func is Tensor.__getitem__ and isinstance(args[0], Mask):
            return _slice(*args)
        if func in _SIZES or func.__name__ == "__get__" or _is_about_layout(func):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        raise OwnAttention("it computes with the mask itself")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Mask({self.description})"


def _is_about_layout(func: Any) -> bool:
    """Such questions come from outside the traced code, and the compiler could not trace the match."""
    return not torch.compiler.is_dynamo_compiling() and bool(_LAYOUT_QUESTIONS.fullmatch(func.__name__))


def _carrying(description: Description, shape: tuple[int, ...], device: Any) -> Mask:
    mask = torch.empty((), dtype=torch.bool, device=device).expand(shape).as_subclass(Mask)
    mask.description = description
    return mask


def _slice(mask: Mask, index: Any) -> Mask:
    """Layers trim a mask to the keys that they have, and some drop the first queries, whose logits are not wanted."""
    parts = index if isinstance(index, tuple) else (index,)
    if mask.description is None or not all(part is Ellipsis or isinstance(part, slice) for part in parts):
        raise OwnAttention("it picks values out of the mask itself")
    batch, _, queries, keys = mask.shape
    shape = torch.empty(mask.shape, device="meta")[index].shape
    if shape == mask.shape:
        return mask
    takes_the_last = len(parts) == 4 and parts[2] is not Ellipsis and parts[2].stop is None and parts[2].step is None
    if not takes_the_last or shape != (batch, 1, shape[2], keys):
        raise OwnAttention("it cuts the mask itself")
    causal, window, spans, real, first_query, step = mask.description
    dropped = queries - shape[2]
    spans = None if spans is None else spans[..., dropped:]
    first_query = None if first_query is None else first_query + dropped
    return _carrying(Description(causal, window, spans, real, first_query, step), shape, mask.device)


def _made_alike(one: Any, other: Any) -> bool:
    """Whether two mask functions have the same code, and closures that hold the same functions and numbers."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_made_alike, one, other))
    if hasattr(one, "__code__") and one.__code__ is getattr(other, "__code__", None):
        closures = [tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (one, other)]
        return _made_alike(*closures)
    return type(one) is type(other) is int and one == other


def _is_standard(function: MaskFunction, causal: bool, local_size: int | None) -> bool:
    """Whether it is Transformers' own function for just this causality and window, which need not be evaluated."""
    if local_size is None:
        return function is (masking_utils.causal_mask_function if causal else masking_utils.bidirectional_mask_function)
    if torch.compiler.is_compiling() or local_size < 1:  # torch.compile cannot look into closures.
        return False
    if causal:
        return _made_alike(function, masking_utils.sliding_window_causal_mask_function(local_size))
    return _made_alike(function, masking_utils.sliding_window_bidirectional_mask_function(local_size))


def _spans(seen: Tensor) -> Tensor:
    """`Description.spans`, from booleans whose last dimension is the keys."""
    first = seen.to(torch.uint8).argmax(-1)
    runs = seen[..., 0] + (seen[..., 1:] & ~seen[..., :-1]).sum(-1)
    return torch.stack([torch.where(runs > 1, -1, first), seen.sum(-1)])


def _seen(function: MaskFunction, batch: int, queries: int, keys: int, q_offset: Any, **options: Any) -> Tensor:
    """The (batch, queries, keys) booleans that Transformers would give SDPA."""
    seen: Tensor = masking_utils.sdpa_mask(
        batch, queries, keys, q_offset, mask_function=function, allow_is_causal_skip=False, **options
    )
    return seen[:, 0]


def evaluate(function: MaskFunction, batch: int, queries: int, keys: int, q_offset: Any, **options: Any) -> Tensor:
    """The spans of any mask function. It is evaluated as for SDPA, but for a bounded number of queries at a time."""

    def part(first: int, rows: int) -> Tensor:
        return _spans(_seen(function, batch, rows, keys, q_offset + first, **options))

    if torch.compiler.is_compiling():  # The compiler fuses the matrix away, and a loop would fix its lengths.
        return part(0, queries)
    step = max(_PAIRS_AT_ONCE // (batch * keys), 1)
    return torch.cat([part(first, min(step, queries - first)) for first in range(0, queries, step)], -1)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: Any = None,
    kernels: Kernels | None = None,
    **others: Any,
) -> Mask:
    """What Transformers calls to build a mask. A static cache gives `q_offset` as a tensor, and changes it in place.

    The mask of a step over a cache stays on the device, if the `kernels` can take it.
    """
    causal = "allow_is_bidirectional_skip" not in others
    window = None
    if local_size:
        window = (local_size - 1, 0) if causal else (local_size, local_size)  # A causal window counts the query's key.

    shape, standard = (batch_size, 1, q_length, kv_length), _is_standard(mask_function, causal, local_size)
    options = {"kv_offset": kv_offset, "use_vmap": use_vmap, "device": device}
    static_cache = isinstance(q_offset, Tensor)
    shifted = static_cache or (q_offset - kv_offset != kv_length - q_length and (causal or window or not standard))
    # A mask of padding that is too short is left to `layout`, which refuses it.
    covered = static_cache or attention_mask is None or attention_mask.shape[1] >= q_offset + q_length
    if kernels is not None and kv_length > q_length and covered and kernels.takes_a_cache(causal, window):
        step = None
        if static_cache and standard and causal and attention_mask is None:
            step = Step((q_offset - kv_offset + q_length).int().repeat(batch_size))
        elif q_length == 1 and (shifted or not standard or attention_mask is not None):
            seen = _seen(mask_function, batch_size, 1, kv_length, q_offset, attention_mask=attention_mask, **options)
            step = step_seeing(seen[:, 0])
        if step is not None:
            return _carrying(Description(causal, window, step=step), shape, device)

    spans = real = first_query = None
    if not standard:
        spans = evaluate(mask_function, batch_size, q_length, kv_length, q_offset, **options).cpu()
    if attention_mask is not None:
        # It keeps one shape while a static cache fills, so that one compiled graph serves every step.
        given = attention_mask[:, kv_offset : kv_offset + kv_length].bool().to(torch.int8)
        real = torch.nn.functional.pad(given, (0, kv_length - given.shape[1]), value=-1).cpu()
    if static_cache:
        first_query = (q_offset - kv_offset).cpu()
    elif shifted:
        first_query = torch.full((), q_offset - kv_offset, device=device).cpu()
    return _carrying(Description(causal, window, spans, real, first_query), shape, device)
