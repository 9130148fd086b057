"""Attention as a function of tensors, and as the torch operator `fmhatune::attention`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fmhatune.deploy.table import read_table
from fmhatune.operations.forward import arguments
from fmhatune.operations.forward.arguments import Options
from fmhatune.runtime import forward, planned, sources, training
from fmhatune.runtime.backend import current_backend
from fmhatune.runtime.forward import Vectors
from fmhatune.runtime.kvcache import CacheAttention
from fmhatune.runtime.shortcuts import may_skip_dispatcher
from fmhatune_kernels.declaration import checked_flag

Answer = Any  # O, or (O, LSE)

_LIBRARY = torch.library.Library("fmhatune", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attention(Tensor q, Tensor k, Tensor v, Tensor[] starts, bool causal, float? scale, int[]? window,"
    " float? softcap, bool lse, SymInt[]? packing, str source, Tensor? sinks=None) -> (Tensor, Tensor)"
)


def _real(q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    *fields, source = rest[: len(Options._fields) + 1]
    vectors = dict(zip(("starts_q", "starts_k"), starts, strict=False))
    if isinstance(rest[-1], Tensor):  # The dispatcher leaves out a last argument that has its default.
        vectors["sinks"] = rest[-1]
    options = forward.options_of(fields)
    o, lse = forward.launch(q, k, v, vectors, options, source)
    return o, lse if options.lse else q.new_empty(0, dtype=torch.float32)


def _fake(q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    batch, seq, heads, _ = q.shape
    lse_shape = (batch, heads, seq) if Options(*rest[: len(Options._fields)]).lse else (0,)
    return q.new_empty((batch, seq, heads, v.shape[-1])), q.new_empty(lse_shape, dtype=torch.float32)


_LIBRARY.impl("attention", _real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("fmhatune::attention", _fake, lib=_LIBRARY)


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast, inputs that are not all of one 16-bit type take autocast's."""
    usable = q.dtype == k.dtype == v.dtype and q.dtype in arguments.DTYPE_NAMES
    if usable or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _run(
    inputs: Sequence[Tensor], vectors: Vectors, options: Options, source: str, out: Tensor | None, deterministic: Any
) -> Any:
    """Gives O, which is `out` if that is given, and an LSE that means nothing unless it was asked for."""
    q, k, v = inputs
    deterministic = checked_flag("deterministic", deterministic)
    if training.needs_gradients(q, k, v, vectors.get("sinks")):
        if out is not None:
            raise ValueError("out cannot be given when an input needs gradients")
        return training.attend(q, k, v, vectors, options, source, deterministic)
    if may_skip_dispatcher(q):
        if out is None:
            return forward.launch(q, k, v, vectors, options, source)
        return out, forward.launch_into(out, q, k, v, vectors, options, source)
    starts = [vectors["starts_q"], vectors["starts_k"]] if options.packing else []
    checked = forward.checked_options(options)
    o, lse = torch.ops.fmhatune.attention(q, k, v, starts, *checked, source, vectors.get("sinks"))
    return o if out is None else out.copy_(o), lse


class Attention(CacheAttention):
    """Called like `attention`, with the kernels of one source.

    `varlen` is called like `attention_varlen`, and `with_kvcache` like `attention_with_kvcache`.
    """

    def __init__(self, source: str) -> None:
        self._source = source

    @property
    def source(self) -> str:
        return self._source

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        scale: float | None = None,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        return_lse: bool = False,
        config: Any = None,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        deterministic: bool = False,
        **others: Any,
    ) -> Answer:
        """Attention of (batch, seq, heads, hd) queries over (batch, seq_k, kv_heads, hd) keys and values.

        The causal mask and the (left, right) window align to the bottom right. The LSE is float32 (batch, heads, seq).
        V may have another head size, which O then has too. `sinks` has a logit for each head, which joins the softmax
        and has no value. `config` is a dict of knobs, or the path of an export. O is written into any `out`.

        O and the LSE are differentiable in Q, K, V and the sinks. With `deterministic`, or under
        `torch.use_deterministic_algorithms`, the gradients have the same bits on every run.
        """
        source = self._source if config is None else sources.name_of(config)
        window = tuple(window) if type(window) is list else window
        if others:
            arguments.refuse(others)
        key = (causal, scale, window, softcap, return_lse, None, source)  # as `forward.launch` makes it
        plain = sinks is None and out is None
        if not (outputs := plain and may_skip_dispatcher(q) and planned.repeat((q, k, v), (), key)):
            arguments.require_tensors(q, k, v)
            q, k, v = _autocast(q, k, v)
            if out is not None:
                arguments.require_out(out, q, v)
            vectors = {} if sinks is None else {"sinks": arguments.checked_sinks(sinks, q)}
            options = Options(causal, scale, window, softcap, return_lse)
            outputs = _run((q, k, v), vectors, options, source, out, deterministic)
        return (outputs[0], outputs[1]) if return_lse else outputs[0]

    def varlen(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        causal: bool = False,
        scale: float | None = None,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        return_lse: bool = False,
        config: Any = None,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        deterministic: bool = False,
        **others: Any,
    ) -> Answer:
        """Attention within each sequence of a packed batch of (total, heads, hd). The LSE is (heads, total).

        Sequence i has the rows from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. Rows of no sequence have no defined
        output, and gradients of zero. The two maxima only choose the config.
        """
        arguments.require_tensors(q, k, v, packed=True)
        arguments.refuse(others)
        q, k, v = _autocast(q, k, v)
        if out is not None:
            arguments.require_out(out, q, v)
        packing = arguments.packing_of(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        vectors = {"starts_q": cu_seqlens_q.int().contiguous(), "starts_k": cu_seqlens_k.int().contiguous()}
        if sinks is not None:
            vectors["sinks"] = arguments.checked_sinks(sinks, q)
        window = tuple(window) if type(window) is list else window
        options = Options(causal, scale, window, softcap, return_lse, packing)
        source = self._source if config is None else sources.name_of(config)
        inputs, whole_out = [each.unsqueeze(0) for each in (q, k, v)], None if out is None else out.unsqueeze(0)
        o, lse = _run(inputs, vectors, options, source, whole_out, deterministic)
        o = o.squeeze(0) if out is None else out  # Unlike that of an index, the gradient of a squeeze is a view.
        return (o, lse.squeeze(0)) if return_lse else o


attention = Attention("").__call__
attention_varlen = Attention("").varlen
attention_with_kvcache = Attention("").with_kvcache


def load(path: str | os.PathLike[str]) -> Attention:
    """Loads an exported table, to be called like `attention`. Its kernels are native code: load only what you trust."""
    exported = sources.Exported(read_table(Path(path)))
    current_backend().check(exported)
    return Attention(sources.register(exported))
