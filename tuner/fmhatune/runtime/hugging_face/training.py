"""Training a compiled model whose mask has values, such as padding or packed documents.

torch.compile cannot trace the choice of kernel, so each pass is one operator that finds the mask's layout for itself.
An eager model needs none of this: autograd follows its calls.
"""

from typing import Any

import torch
from torch import Tensor

from fmhatune.operations.forward import arguments
from fmhatune.operations.forward.arguments import Options
from fmhatune.runtime import training
from fmhatune.runtime.forward import checked_options
from fmhatune.runtime.hugging_face.kernels import IMPLEMENTATIONS
from fmhatune.runtime.hugging_face.layout import layout_of
from fmhatune.runtime.hugging_face.masks import Description
from fmhatune.runtime.hugging_face.refusals import Refusal

_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? documents, Tensor? spans, Tensor? real, Tensor? first"
_SETTINGS = "str name, bool causal, int[]? window, float? scale, float? softcap"
_TENSOR_COUNT = _TENSORS.count("Tensor")


class _MaskedCall:
    """The kernel's call for an operator's inputs. `queries` and `keys` index the rows that take part in it."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, documents: Any, *rest: Any) -> None:
        spans, real, first_query, name, causal, window, scale, softcap = rest
        mask = Description(causal, window and tuple(window), spans, real, first_query)
        try:
            layout = layout_of(mask, documents, (q.shape[0], q.shape[1], k.shape[1]), q.device)
        except ValueError as error:
            raise Refusal(str(error)) from None
        self.source = IMPLEMENTATIONS[name].attention.source
        self.vectors, packing = {} if sinks is None else {"sinks": sinks}, None
        self.queries: Any = slice(None)
        self.keys: Any = (slice(None), layout.keys)
        if layout.packed:
            queries, keys = layout.packed
            # With an index of one more dimension, the rows come out as a batch of 1.
            self.queries, self.keys = (tuple(index[None] for index in side.places) for side in layout.packed)
            self.vectors |= {"starts_q": queries.starts, "starts_k": keys.starts}
            packing = (len(queries.starts) - 1, queries.longest, keys.longest)
        self.options = checked_options(Options(layout.causal, scale, layout.window, softcap, True, packing))
        self.operands = {"q": q[self.queries], "k": k[self.keys], "v": v[self.keys]}


def _spread(part: Tensor, whole_shape: Any, index: Any) -> Tensor:
    whole = part.new_zeros(whole_shape)
    whole[index] = part
    return whole


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Gives O, and the LSE as (batch, seq, heads). Rows that are left out have zeros."""
    call = _MaskedCall(q, k, v, *rest)
    queries, keys, values = call.operands.values()
    o, lse = training.launch_forward(queries, keys, values, call.vectors, call.options, call.source)
    training.note_backend(lse := _spread(lse.transpose(1, 2), q.shape[:-1], call.queries))
    return _spread(o, (*q.shape[:-1], v.shape[-1]), call.queries), lse


def _backward(do: Tensor, o: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    call = _MaskedCall(q, k, v, *rest)
    operands = call.operands | {"o": o[call.queries], "do": do[call.queries]}
    vectors = call.vectors | {"lse": lse[call.queries].transpose(1, 2).contiguous()}
    with training.on_backend_of(lse):
        dq, dk, dv, *dsinks = training.launch_backward(operands, vectors, call.options, call.source, False)
    return [
        _spread(dq, q.shape, call.queries),
        _spread(dk, k.shape, call.keys),
        _spread(dv, v.shape, call.keys),
        *dsinks,
    ]


def _operator(name: str, function: Any, schema: str) -> Any:
    tags = (torch.Tag.cudagraph_unsafe,)  # A graph cannot replay a choice that is made on the host.
    return torch.library.custom_op(f"fmhatune::{name}", function, mutates_args=(), schema=schema, tags=tags)


_attention = _operator("masked_attention_training", _forward, f"({_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor)")
_attention_backward = _operator(
    "masked_attention_backward",
    _backward,
    f"(Tensor grad_o, Tensor o, Tensor lse, {_TENSORS}, {_SETTINGS}) -> Tensor[]",
)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _fake_backward(do: Tensor, o: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Any, *_: Any) -> Any:
    return [each.new_empty(each.shape) for each in (q, k, v, sinks) if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_COUNT])
    ctx.settings = inputs[_TENSOR_COUNT:]


def _differentiate(ctx: Any, do: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _attention_backward(do, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (_TENSOR_COUNT + len(ctx.settings) - len(gradients))


_attention.register_fake(_fake_forward)
_attention_backward.register_fake(_fake_backward)
_attention.register_autograd(_differentiate, setup_context=_save)


def attend_differentiably(
    name: str, q: Tensor, k: Tensor, v: Tensor, scale: Any, softcap: Any, sinks: Any, documents: Any, mask: Description
) -> Tensor:
    sinks = None if sinks is None else arguments.checked_sinks(sinks, q)
    tensors = (q, k, v, sinks, documents, mask.spans, mask.real, mask.first_query)
    o: Tensor = _attention(*tensors, name, mask.causal, mask.window, scale, softcap)[0]
    return o
