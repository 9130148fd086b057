"""Attention as a function of GPU tensors, and as the torch operator `fmhatune::attention`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from fmhatune.runtime import sources
from fmhatune.runtime.arguments import Options, packing_of, refuse, require_tensors
from fmhatune.runtime.launch import again, card, launch
from fmhatune.table import read_table
from fmhatune_kernels.problem import checked_softcap, checked_window

Answer = Any  # O, or (O, LSE)

_LIBRARY = torch.library.Library("fmhatune", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attention(Tensor q, Tensor k, Tensor v, Tensor[] starts, bool causal, float? scale, int[]? window,"
    " float? softcap, bool lse, SymInt[]? packing, str source) -> (Tensor, Tensor)"
)


def _real(q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    options = Options._make(tuple(value) if isinstance(value, list) else value for value in rest[:-1])
    o, lse = launch(q, k, v, tuple(starts), options, rest[-1])
    return o, lse if options.lse else q.new_empty(0, dtype=torch.float32)


def _fake(q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (q.shape[0], q.shape[2], q.shape[1]) if Options(*rest[:-1]).lse else (0,)
    return q.new_empty(q.shape), q.new_empty(shape, dtype=torch.float32)


_LIBRARY.impl("attention", _real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("fmhatune::attention", _fake, lib=_LIBRARY)


def _unwatched(q: Any) -> bool:
    """The dispatcher would double a call's cost, so it is passed by unless something is tracing."""
    return not is_dynamo_compiling() and type(q) is Tensor and not _len_torch_dispatch_stack() and not _is_tracing()


def _run(q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, ...], options: Options, source: str) -> Any:
    if _unwatched(q):
        return launch(q, k, v, starts, options, source)
    causal, scale, window, softcap, lse, packing = options
    extras = checked_window(window, causal), checked_softcap(softcap)
    return torch.ops.fmhatune.attention(q, k, v, list(starts), bool(causal), scale, *extras, bool(lse), packing, source)


class Attention:
    """Called like `attention`, with the kernels of one source. `varlen` is called like `attention_varlen`."""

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
        **others: Any,
    ) -> Answer:
        """Forward attention of (batch, seq, heads, hd) queries over (batch, seq_k, kv_heads, hd) keys and values.

        The causal mask and the (left, right) window align to the bottom right. The LSE is float32 (batch, heads, seq).
        `config` is a dict of knobs, or the path of an export.
        """
        source = self._source if config is None else sources.name_of(config)
        options = causal, scale, tuple(window) if type(window) is list else window, softcap, return_lse, None
        if others:
            refuse(others)
        if not (done := _unwatched(q) and again(q, k, v, (), options, source)):
            require_tensors(q, k, v)
            done = _run(q, k, v, (), Options(*options), source)
        return tuple(done) if return_lse else done[0]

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
        **others: Any,
    ) -> Answer:
        """Attention within each sequence of a packed batch of (total, heads, hd). The LSE is (heads, total).

        Sequence i has the rows from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. Rows of no sequence are not written.
        The two maxima only choose the config.
        """
        require_tensors(q, k, v, packed=True)
        refuse(others)
        packing = packing_of(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        starts = cu_seqlens_q.int().contiguous(), cu_seqlens_k.int().contiguous()
        options = Options(
            causal, scale, tuple(window) if type(window) is list else window, softcap, return_lse, packing
        )
        source = self._source if config is None else sources.name_of(config)
        o, lse = _run(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), starts, options, source)
        return (o[0], lse[0]) if return_lse else o[0]


attention = Attention("").__call__
attention_varlen = Attention("").varlen


def load(path: str | os.PathLike[str]) -> Attention:
    """An exported table, to be called like `attention`. Its kernels are native code: load only what you trust."""
    exported = sources.Exported(read_table(Path(path)))
    if torch.cuda.is_available():
        exported.check(*card(torch.device("cuda"))[:2])
    return Attention(sources.register(exported))
