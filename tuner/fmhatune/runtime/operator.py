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
from fmhatune.runtime import planned, sources
from fmhatune.runtime.backend import current_backend
from fmhatune.runtime.kvcache import CacheAttention, decoding_step
from fmhatune.runtime.shortcuts import may_skip_dispatcher
from fmhatune_kernels.declaration import checked_flag, checked_softcap, checked_window

Answer = Any  # O, or (O, LSE)

_LIBRARY = torch.library.Library("fmhatune", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attention(Tensor q, Tensor k, Tensor v, Tensor[] starts, bool causal, float? scale, int[]? window,"
    " float? softcap, bool lse, SymInt[]? packing, str source, Tensor? sinks=None) -> (Tensor, Tensor)"
)


def _launch(q: Tensor, k: Tensor, v: Tensor, vectors: dict[str, Tensor], options: Options, source: str) -> Any:
    """Gives O, and an LSE that means nothing unless it was asked for."""
    key = (*options, source, *vectors)
    if outputs := planned.repeat((q, k, v), list(vectors.values()), key):
        return outputs[:2]
    if step := decoding_step(q, k, v, vectors, options, source):
        return step
    operands = {"q": q, "k": k, "v": v}
    problem = arguments.problem_of(operands | vectors, options)
    scalars = arguments.scalars_of(problem, options.scale)
    return planned.launch(problem, source, operands, vectors, scalars, key, arguments.settle_if_empty)


def _real(q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    *fields, source = rest[: len(Options._fields) + 1]
    vectors = dict(zip(("starts_q", "starts_k"), starts, strict=False))
    if isinstance(rest[-1], Tensor):  # The dispatcher leaves out a last argument that has its default.
        vectors["sinks"] = rest[-1]
    options = Options._make(tuple(value) if isinstance(value, list) else value for value in fields)
    o, lse = _launch(q, k, v, vectors, options, source)
    return o, lse if options.lse else q.new_empty(0, dtype=torch.float32)


def _fake(q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    batch, seq, heads, _ = q.shape
    lse_shape = (batch, heads, seq) if Options(*rest[: len(Options._fields)]).lse else (0,)
    return q.new_empty((batch, seq, heads, v.shape[-1])), q.new_empty(lse_shape, dtype=torch.float32)


_LIBRARY.impl("attention", _real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("fmhatune::attention", _fake, lib=_LIBRARY)


def _run(q: Tensor, k: Tensor, v: Tensor, vectors: dict[str, Tensor], options: Options, source: str) -> Any:
    if may_skip_dispatcher(q):
        return _launch(q, k, v, vectors, options, source)
    starts = [vectors["starts_q"], vectors["starts_k"]] if options.packing else []
    causal, scale = checked_flag("causal", options.causal), arguments.checked_scale(options.scale)
    window, softcap = checked_window(options.window, causal), checked_softcap(options.softcap)
    checked = Options(causal, scale, window, softcap, bool(options.lse), options.packing)
    return torch.ops.fmhatune.attention(q, k, v, starts, *checked, source, vectors.get("sinks"))


class Attention(CacheAttention):
    """Called like `attention`, with the kernels of one source.

    `varlen` is called like `attention_varlen`, and `with_kvcache` like `attention_with_kvcache`.
    """

    def __init__(self, source: str) -> None:
        self._source = source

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
        **others: Any,
    ) -> Answer:
        """Forward attention of (batch, seq, heads, hd) queries over (batch, seq_k, kv_heads, hd) keys and values.

        The causal mask and the (left, right) window align to the bottom right. The LSE is float32 (batch, heads, seq).
        V may have another head size, which O then has too. `sinks` has a logit for each head, which joins the softmax
        and has no value. `config` is a dict of knobs, or the path of an export.
        """
        source = self._source if config is None else sources.name_of(config)
        window = tuple(window) if type(window) is list else window
        if others:
            arguments.refuse(others)
        key = (causal, scale, window, softcap, return_lse, None, source)  # as `_launch` makes it, but quicker
        if not (outputs := sinks is None and may_skip_dispatcher(q) and planned.repeat((q, k, v), (), key)):
            arguments.require_tensors(q, k, v)
            vectors = {} if sinks is None else {"sinks": arguments.checked_sinks(sinks, q)}
            outputs = _run(q, k, v, vectors, Options(causal, scale, window, softcap, return_lse), source)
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
        **others: Any,
    ) -> Answer:
        """Attention within each sequence of a packed batch of (total, heads, hd). The LSE is (heads, total).

        Sequence i has the rows from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. Rows of no sequence are not written.
        The two maxima only choose the config.
        """
        arguments.require_tensors(q, k, v, packed=True)
        arguments.refuse(others)
        packing = arguments.packing_of(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        vectors = {"starts_q": cu_seqlens_q.int().contiguous(), "starts_k": cu_seqlens_k.int().contiguous()}
        if sinks is not None:
            vectors["sinks"] = arguments.checked_sinks(sinks, q)
        window = tuple(window) if type(window) is list else window
        options = Options(causal, scale, window, softcap, return_lse, packing)
        source = self._source if config is None else sources.name_of(config)
        o, lse = _run(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), vectors, options, source)
        return (o[0], lse[0]) if return_lse else o[0]


attention = Attention("").__call__
attention_varlen = Attention("").varlen
attention_with_kvcache = Attention("").with_kvcache


def load(path: str | os.PathLike[str]) -> Attention:
    """Loads an exported table, to be called like `attention`. Its kernels are native code: load only what you trust."""
    exported = sources.Exported(read_table(Path(path)))
    current_backend().check(exported)
    return Attention(sources.register(exported))
