"""Attention that autograd can follow, as the operators `fmhatune::attention_training` and `attention_backward`.

Inference has an operator of its own, with no autograd formula, so that a compiled model pays nothing for one.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fmhatune.operations.backward.arguments import backward_scalars, settle_if_empty
from fmhatune.operations.forward import arguments
from fmhatune.operations.forward.arguments import Options
from fmhatune.runtime import forward, planned
from fmhatune.runtime.backend import Backend, current_backend, running_on
from fmhatune.runtime.forward import Vectors
from fmhatune.runtime.sources import names_by_pass

_VECTORS = ("starts_q", "starts_k", "sinks")
_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? starts_q, Tensor? starts_k, Tensor? sinks"
_OPTIONS = "bool causal, float? scale, int[]? window, float? softcap, bool lse, SymInt[]? packing"
_SETTINGS = f"{_OPTIONS}, str source, bool deterministic"

# By the memory of a forward pass's LSE, the emulator that made it. Its backward pass may run after the block has ended.
_EMULATORS: WeakKeyDictionary[torch.UntypedStorage, Backend] = WeakKeyDictionary()


def note_backend(lse: Tensor) -> None:
    if lse.is_cpu:
        _EMULATORS[lse.untyped_storage()] = current_backend()


def on_backend_of(lse: Tensor) -> AbstractContextManager[None]:
    """Runs a block where the forward pass that made this LSE ran."""
    return running_on(_EMULATORS.get(lse.untyped_storage(), current_backend()))


def launch_forward(q: Tensor, k: Tensor, v: Tensor, vectors: Vectors, options: Options, source: str) -> Any:
    """Gives O and the LSE."""
    source, _ = names_by_pass(source)
    o, lse = forward.launch(q.detach(), k.detach(), v.detach(), vectors, options._replace(lse=True), source)
    note_backend(lse)
    return o, lse


def launch_backward(
    operands: dict[str, Tensor], vectors: Vectors, options: Options, source: str, deterministic: bool
) -> list[Tensor]:
    """The gradients of Q, K, V and any sinks. The operands are Q, K, V, O and dO. The LSE is among the vectors."""
    _, source = names_by_pass(source)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    operands = {name: planned.readable(operand) for name, operand in operands.items()}
    options = options._replace(lse="dlse" in vectors)
    key = ("backward", deterministic, *options, source, *vectors)
    if outputs := planned.repeat(list(operands.values()), list(vectors.values()), key):
        return outputs[: 3 + ("sinks" in vectors)]
    problem = replace(arguments.problem_of(operands | vectors, options), backward=True, deterministic=deterministic)
    scalars = arguments.scalars_of(problem, options.scale) | backward_scalars(operands | vectors)
    return planned.launch(problem, source, operands, vectors, scalars, key, settle_if_empty)


def _given(names: tuple[str, ...], tensors: tuple[Tensor | None, ...]) -> Vectors:
    return {name: tensor for name, tensor in zip(names, tensors, strict=True) if tensor is not None}


def _forward(q: Tensor, k: Tensor, v: Tensor, starts_q: Any, starts_k: Any, sinks: Any, *settings: Any) -> Any:
    *fields, source, _ = settings
    return launch_forward(q, k, v, _given(_VECTORS, (starts_q, starts_k, sinks)), forward.options_of(fields), source)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, seq, heads, _hd = q.shape
    return q.new_empty((batch, seq, heads, v.shape[-1])), q.new_empty((batch, heads, seq), dtype=torch.float32)


def _backward(do: Tensor, dlse: Any, o: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    starts_q, starts_k, sinks, *fields, source, deterministic = rest
    # The kernels take any strides here but the last, and compilers and hooks are free to change them.
    rows = (None if each is None else each.contiguous() for each in (lse, dlse))
    vectors = _given(("lse", "dlse", *_VECTORS), (*rows, starts_q, starts_k, sinks))
    operands = {"q": q, "k": k, "v": v, "o": o, "do": do}
    with on_backend_of(lse):
        return launch_backward(operands, vectors, forward.options_of(fields), source, deterministic)


def _fake_backward(do: Tensor, dlse: Any, o: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    q, k, v, _, _, sinks, *_ = inputs
    return [each.new_empty(each.shape) for each in (q, k, v, sinks) if each is not None]


_attention = torch.library.custom_op(
    "fmhatune::attention_training", _forward, mutates_args=(), schema=f"({_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor)"
)
_attention_backward = torch.library.custom_op(
    "fmhatune::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad_o, Tensor? grad_lse, Tensor o, Tensor log_sums, {_TENSORS}, {_SETTINGS}) -> Tensor[]",
)
_attention.register_fake(_fake_forward)
_attention_backward.register_fake(_fake_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors = 3 + len(_VECTORS)
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.settings = inputs[tensors:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    o, lse, *tensors = ctx.saved_tensors
    do = torch.zeros_like(o) if do is None else do
    dq, dk, dv, *dsinks = _attention_backward(do, dlse, o, lse, *tensors, *ctx.settings)
    return dq, dk, dv, None, None, next(iter(dsinks), None), *(None for _ in ctx.settings)


_attention.register_autograd(_differentiate, setup_context=_save)


def needs_gradients(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs)


def attend(
    q: Tensor, k: Tensor, v: Tensor, vectors: Vectors, options: Options, source: str, deterministic: bool
) -> tuple[Tensor, Tensor]:
    """Gives O and the LSE, and records how to differentiate both."""
    settings = (
        *forward.checked_options(options),
        source,
        deterministic or torch.are_deterministic_algorithms_enabled(),
    )
    outputs: tuple[Tensor, Tensor] = _attention(q, k, v, *(vectors.get(name) for name in _VECTORS), *settings)
    return outputs
