"""torch's fused attention operators on our kernels. A call that they cannot serve raises ValueError, with the reason.

Each takes the name of a source of kernels, and then its operator's arguments, less any last ones that have their
defaults. Outputs are laid out as torch lays them out, since code that it has compiled relies on that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmhatune.launch.call import tma_can_read
from fmhatune.operations.forward import arguments
from fmhatune.operations.forward.arguments import Options
from fmhatune.runtime import forward, training
from fmhatune.runtime.forward import Vectors
from fmhatune.runtime.operator import Attention

_PLAIN_WORDS = {"dropout_p": "dropout", "attn_mask": "a mask", "attn_bias": "a mask"}
_Packing = tuple[Tensor | None, Tensor | None, int, int]  # the starts and the longest, of queries and of keys


def _refuse(**asked: Any) -> None:
    for name, value in asked.items():
        if isinstance(value, Tensor) or value:
            raise ValueError(f"it has {_PLAIN_WORDS.get(name, name)}")


def _swapped(*tensors: Tensor) -> list[Tensor]:
    """From (batch, heads, seq, hd) to our layout, or back."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _top_left(q: Tensor, k: Tensor, causal: bool, scale: float | None, lse: bool) -> Options:
    if causal and q.shape[2] != k.shape[2]:
        raise ValueError("it has a causal mask aligned to the top left, over unequal lengths")
    return Options(causal, scale, lse=lse)


def _laid_out_like(q: Tensor, hd_v: int) -> Tensor:
    if hd_v == q.shape[3]:
        return torch.empty_like(q)
    order = sorted(range(3), key=q.stride, reverse=True)
    return torch.empty_permuted((*q.shape[:3], hd_v), (*order, 3), dtype=q.dtype, device=q.device)


def _forward(source: str, inputs: Sequence[Tensor], vectors: Vectors, options: Options, out: Any = None) -> Any:
    q, k, v = (each.detach() if each.requires_grad else each for each in inputs)
    arguments.require_tensors(q, k, v)
    if out is None and not q.is_contiguous():
        out = _laid_out_like(q, v.shape[3])
    if out is None:
        o, lse = forward.launch(q, k, v, vectors, options, source)
    else:
        arguments.require_out(out, q, v)
        o, lse = out, forward.launch_into(out, q, k, v, vectors, options, source)
    if options.lse:
        training.note_backend(lse)
    return o, lse


def _backward(source: str, tensors: Sequence[Tensor], lse: Tensor, vectors: Vectors, options: Options) -> list[Tensor]:
    do, q, k, v, o = tensors
    operands = {"q": q, "k": k, "v": v, "o": o, "do": do}
    vectors = {"lse": lse.reshape(q.shape[0], q.shape[2], q.shape[1]).contiguous(), **vectors}
    if q.is_contiguous() and k.is_contiguous() and v.is_contiguous():
        return training.launch_backward(operands, vectors, options, source, False)
    gradients = {f"d{name}": torch.empty_like(operands[name]) for name in "qkv"}
    if not all(map(tma_can_read, gradients.values())):
        raise ValueError("its gradients would not be aligned")
    training.launch_backward(operands | gradients, vectors, options, source, False)
    return list(gradients.values())


def _flash_call(q: Tensor, packing: _Packing, causal: bool, **keywords: Any) -> tuple[Vectors, Options]:
    """The vectors and the options of a call of the flash operators, whose masks align to the bottom right too."""
    scale, sides = (
        keywords.pop("scale", None),
        [keywords.pop(f"window_size_{side}", None) for side in ("left", "right")],
    )
    _refuse(**keywords)
    left, right = (-1 if side is None or side < 0 else side for side in sides)
    window = None if left < 0 and (causal or right < 0) else (left, right)
    starts_q, starts_k, *_ = packing
    if starts_q is None or starts_k is None:
        return {}, Options(causal, scale, window, lse=True)
    sizes = arguments.packing_of(q, *packing)
    vectors = {"starts_q": starts_q.int().contiguous(), "starts_k": starts_k.int().contiguous()}
    return vectors, Options(causal, scale, window, None, True, sizes)


def _flash(source: str, out: Tensor | None, *given: Any, **keywords: Any) -> Any:
    q, k, v, starts_q, starts_k, max_q, max_k, dropout_p, causal, return_debug_mask = given
    _refuse(dropout_p=dropout_p, return_debug_mask=return_debug_mask)
    if keywords.get("block_table") is not None and keywords.get("seqused_k") is not None:
        cache = {"page_table": keywords.pop("block_table"), "cache_seqlens": keywords.pop("seqused_k")}
        _, options = _flash_call(q, (None, None, 0, 0), causal, **keywords)
        cache |= {"causal": causal, "scale": options.scale, "window": options.window, "return_lse": True}
        cache |= {"cu_seqlens_q": starts_q, "max_seqlen_q": max_q, "out": torch.empty_like(q) if out is None else out}
        return Attention(source).with_kvcache(q.detach(), k.detach(), v.detach(), **cache)
    vectors, options = _flash_call(q, (starts_q, starts_k, max_q, max_k), causal, **keywords)
    if not vectors:
        return _forward(source, (q, k, v), vectors, options, out)
    o, lse = _forward(source, (q[None], k[None], v[None]), vectors, options, None if out is None else out[None])
    return o[0], lse[0]


def flash_forward(source: str, *given: Any, **keywords: Any) -> Any:
    o, lse = _flash(source, None, *given, **keywords)
    random_state, unused = (o.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return o, lse, random_state, unused, o.new_empty(0)


def flash_forward_in_place(source: str, out: Tensor, *given: Any, **keywords: Any) -> Any:
    return _flash(source, out, *given, **keywords)[1]


def flash_backward(source: str, *given: Any, **keywords: Any) -> Any:
    *tensors, lse, starts_q, starts_k, max_q, max_k, dropout_p, causal, _, _ = given
    _refuse(dropout_p=dropout_p)
    vectors, options = _flash_call(lse, (starts_q, starts_k, max_q, max_k), causal, **keywords)
    if not vectors:
        return tuple(_backward(source, tensors, lse, vectors, options))
    return tuple(each[0] for each in _backward(source, [each[None] for each in tensors], lse, vectors, options))


def cudnn_forward(
    source: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Tensor | None,
    with_lse: bool,
    dropout_p: float = 0.0,
    causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Any:
    """torch prefers cuDNN on these cards, so a call that may go to the flash back end comes here."""
    _refuse(attn_bias=attn_bias, dropout_p=dropout_p, return_debug_mask=return_debug_mask)
    if not torch.backends.cuda.flash_sdp_enabled():  # type: ignore[no-untyped-call]
        raise ValueError("the program has turned the flash back end off")
    o, lse = _forward(source, _swapped(q, k, v), {}, _top_left(q, k, causal, scale, with_lse))
    seed, offset = (o.new_empty((), dtype=torch.int64) for _ in range(2))
    lse = lse.unsqueeze(-1) if with_lse else None
    return o.transpose(1, 2), lse, None, None, q.shape[2], k.shape[2], seed, offset, None


def cudnn_backward(source: str, *given: Any, scale: float | None = None) -> Any:
    do, q, k, v, o, lse, _, _, attn_bias, _, _, _, _, dropout_p, causal = given
    _refuse(attn_bias=attn_bias, dropout_p=dropout_p)
    options = _top_left(q, k, causal, scale, True)
    return tuple(_swapped(*_backward(source, _swapped(do, q, k, v, o), lse, {}, options)))


def efficient_forward(
    source: str, q: Tensor, k: Tensor, v: Tensor, attn_bias: Tensor | None, *_: Any, **__: Any
) -> Any:
    """Serves nothing. torch comes here when neither flash nor cuDNN will do, and the user should learn why."""
    _refuse(attn_bias=attn_bias)
    raise ValueError("it is in float32" if q.dtype == torch.float32 else "torch chose its memory-efficient back end")


def cpu_forward(
    source: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    _refuse(attn_mask=attn_mask, dropout_p=dropout_p)
    o, lse = _forward(source, _swapped(q, k, v), {}, _top_left(q, k, causal, scale, True))
    training.note_backend(lse := lse.mT.contiguous().mT)
    return o.transpose(1, 2), lse


def cpu_backward(source: str, *given: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
    do, q, k, v, o, lse, dropout_p, causal = given
    _refuse(attn_mask=attn_mask, dropout_p=dropout_p)
    gradients = _backward(source, _swapped(do, q, k, v, o), lse, {}, _top_left(q, k, causal, scale, True))
    return tuple(_swapped(*(each.contiguous() for each in gradients)))
