"""Checks what a caller gives, and makes a call of it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fmhatune.runtime.call import Call, extras_of
from fmhatune_kernels.problem import Problem

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_NOT_YET = {
    "dropout": "dropout",
    "dropout_p": "dropout",
    "attn_mask": "an arbitrary mask",
    "mask": "an arbitrary mask",
    "alibi_slopes": "a bias",
    "block_table": "paged KV",
    "page_table": "paged KV",
}


class Options(NamedTuple):
    """`packing` is a packed batch's count of sequences, and its longest queries and keys."""

    causal: bool = False
    scale: float | None = None
    window: Sequence[int] | None = None
    softcap: float | None = None
    lse: bool = False
    packing: tuple[int, int, int] | None = None


def refuse(others: dict[str, Any]) -> None:
    """Other libraries' keywords pass only if they ask for nothing."""
    for name, value in others.items():
        if name not in _NOT_YET:
            raise ValueError(f"there is no argument {name!r}")
        if value is not None and not (isinstance(value, int | float) and value == 0):
            raise ValueError(f"{_NOT_YET[name]} is not supported ({name})")


def require_tensors(q: Any, k: Any, v: Any, packed: bool = False) -> None:
    tensors = isinstance(q, torch.Tensor) and isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)
    if not (tensors and q.ndim == k.ndim == v.ndim == 4 - packed):
        raise ValueError(f"q, k and v must be tensors of ({'total' if packed else 'batch, seq'}, heads, hd)")
    if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        raise ValueError("an input needs gradients, and there is no backward pass: call it under torch.no_grad()")


def packing_of(q: torch.Tensor, starts_q: Any, starts_k: Any, max_q: Any, max_k: Any) -> tuple[int, int, int]:
    for starts in (starts_q, starts_k):
        if not (isinstance(starts, torch.Tensor) and starts.dtype in (torch.int32, torch.int64) and starts.ndim == 1):
            raise ValueError("cu_seqlens_q and cu_seqlens_k must be int32 tensors of (sequences + 1,)")
    if not (starts_q.shape == starts_k.shape and starts_q.shape[0] and starts_q.device == starts_k.device == q.device):
        raise ValueError("cu_seqlens_q and cu_seqlens_k must be of one length, and on the device of q")
    if not all(isinstance(longest, int | torch.SymInt) and longest >= 0 for longest in (max_q, max_k)):
        raise ValueError("max_seqlen_q and max_seqlen_k must be ints of 0 or more")
    return starts_q.shape[0] - 1, max_q, max_k


def problem_of(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options) -> Problem:
    """A packed batch comes as a batch of 1. What is empty counts as 1, so that all the rest is still checked."""
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must be all bfloat16 or all float16, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}")
    (batch, seq, heads, hd), (_, seq_k, kv_heads, _) = q.shape, k.shape
    if not k.shape == v.shape == (batch, seq_k, kv_heads, hd):
        raise ValueError(f"the shapes do not agree: q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}")
    if not (options.scale is None or (isinstance(options.scale, int | float) and 1e-30 < options.scale < 1e30)):
        raise ValueError(f"scale must be a finite number over 0, not {options.scale!r}")
    if options.packing:
        # These only choose a config, so they are held to what the tensors allow.
        batch, max_q, max_k = options.packing
        seq, seq_k = min(seq, max_q), min(seq_k, max_k)
        batch = min(batch, math.ceil(2 * q.shape[1] / max(seq, seq_k, 1)), 2**16)
    sizes = (hd, max(seq, 1), max(seq_k, 1), max(batch, 1), heads, kv_heads)
    extras: Any = (options.window, options.softcap, bool(options.packing))
    return Problem(*sizes, _DTYPES[q.dtype], bool(options.causal), bool(options.lse), *extras)


def readable(tensor: torch.Tensor) -> bool:
    """Whether TMA can follow its strides."""
    *outer, (_, last) = zip(tensor.shape, tensor.stride(), strict=True)
    regular = last == 1 and all(size == 1 or (step > 0 and step % 8 == 0) for size, step in outer)
    return regular and tensor.data_ptr() % 16 == 0


def make_call(
    problem: Problem, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None, *starts: torch.Tensor
) -> Call:
    """An input is copied only if TMA cannot read it where it is."""
    q, k, v = (
        x.detach() if readable(x) else x.detach().clone(memory_format=torch.contiguous_format) for x in (q, k, v)
    )
    lse = q.new_empty((q.shape[0], problem.heads, q.shape[1]) if problem.lse else (1, 1, 1), dtype=torch.float32)
    extras = extras_of(problem, *(each.to(torch.int32).contiguous() for each in starts))
    return Call(q, k, v, q.new_empty(q.shape), lse, float(scale or problem.hd**-0.5), problem.lse, None, extras)


def settle_if_empty(call: Call) -> bool:
    """With no query or no key there is nothing to launch."""
    starts = call.extras and call.extras.starts_q
    if empty := not (call.q.numel() and call.k.numel()) or (starts is not None and len(starts) == 1):
        call.o.zero_()
        call.lse.fill_(-math.inf)
    return empty
