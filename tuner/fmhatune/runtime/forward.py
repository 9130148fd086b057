"""Launches the forward kernel for a public call whose Q, K and V are (batch, seq, heads, hd)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmhatune.launch.call import tma_can_read
from fmhatune.operations.forward import arguments
from fmhatune.operations.forward.arguments import Options
from fmhatune.runtime import planned
from fmhatune.runtime.kvcache import decoding_step
from fmhatune_kernels.declaration import checked_flag, checked_softcap, checked_window

Vectors = dict[str, Tensor]  # a packed batch's starts and the sinks, by their names in the signature


def _launch_anew(operands: dict[str, Tensor], vectors: Vectors, options: Options, source: str, key: Any) -> Any:
    problem = arguments.problem_of(operands | vectors, options)
    scalars = arguments.scalars_of(problem, options.scale)
    return planned.launch(problem, source, operands, vectors, scalars, key, arguments.settle_if_empty)


def launch(q: Tensor, k: Tensor, v: Tensor, vectors: Vectors, options: Options, source: str) -> Any:
    """Gives O, and an LSE that means nothing unless it was asked for."""
    key = (*options, source, *vectors)
    if outputs := planned.repeat((q, k, v), list(vectors.values()), key):
        return outputs[:2]
    step = decoding_step(q, k, v, vectors, options, source)
    return step or _launch_anew({"q": q, "k": k, "v": v}, vectors, options, source, key)


def launch_into(out: Tensor, q: Tensor, k: Tensor, v: Tensor, vectors: Vectors, options: Options, source: str) -> Any:
    """Writes O into `out`, and gives the LSE. O is copied there if TMA cannot write it, or if an input lives there."""
    shares_memory = any(out.untyped_storage().data_ptr() == each.untyped_storage().data_ptr() for each in (q, k, v))
    step = decoding_step(q, k, v, vectors, options, source)
    if step or shares_memory or not tma_can_read(out):
        o, lse = step or launch(q, k, v, vectors, options, source)
        out.copy_(o)
        return lse
    torch.autograd.graph.increment_version(out)  # So autograd notices, if it has saved the old values.
    key = (*options, source, *vectors, "out")
    if others := planned.repeat((q, k, v, out), list(vectors.values()), key):
        return others[0]
    return _launch_anew({"q": q, "k": k, "v": v, "o": out}, vectors, options, source, key)[1]


def checked_options(options: Options) -> Options:
    """The options as an operator takes them."""
    causal, scale = checked_flag("causal", options.causal), arguments.checked_scale(options.scale)
    window, softcap = checked_window(options.window, causal), checked_softcap(options.softcap)
    return Options(causal, scale, window, softcap, bool(options.lse), options.packing)


def options_of(fields: Sequence[Any]) -> Options:
    """The options that an operator was called with. The dispatcher turns tuples into lists."""
    return Options._make(tuple(value) if isinstance(value, list) else value for value in fields)
