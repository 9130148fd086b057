"""Attention by its definition, sharing nothing with the kernels, in chunks so that long sequences fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fmhatune.launch.call import Call
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem

_CHUNK_SCORES = 2**26
_FLOAT64_UP_TO = 2**24  # scores
# A sink far over a row's scores makes its O vanish. A GPU's exp2 gives 0 below 2^-126, so a row may err by this.
_FLUSHED = 2.0**-116


@dataclass(frozen=True)
class Reference:
    """The right O and LSE. `plain_error` is each row's error in a correct kernel that rounds P and O to 16 bits."""

    o: torch.Tensor
    lse: torch.Tensor
    plain_error: torch.Tensor


def _chunks(batch: int, heads: int, seq: int, seq_k: int, scores: int) -> Iterator[tuple[slice, slice, slice]]:
    rows = max(min(scores // seq_k, seq), 1)
    some_heads = max(min(scores // (seq_k * rows), heads), 1)
    batches = max(scores // (seq_k * rows * some_heads), 1)
    for b in range(0, batch, batches):
        for h in range(0, heads, some_heads):
            for row in range(0, seq, rows):
                yield slice(b, b + batches), slice(h, h + some_heads), slice(row, row + rows)


def reference(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    scale: float,
    precision: torch.dtype = torch.float32,
    chunk_scores: int = _CHUNK_SCORES,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> Reference:
    (batch, seq, heads, hd), (_, seq_k, kv_heads, _) = q.shape, k.shape
    o = q.new_zeros((batch, seq, heads, v.shape[-1]), dtype=precision)
    lse = q.new_full((batch, heads, seq), -torch.inf, dtype=precision)
    plain_error = q.new_zeros((batch, seq, heads), dtype=precision)
    if sinks is not None:
        lse.copy_(sinks[:, None])
    if not (seq and seq_k):
        return Reference(o, lse, plain_error)
    left, right = window or (-1, -1)
    kv_head = torch.arange(heads, device=q.device) // (heads // kv_heads)
    faced_key = torch.arange(seq, device=q.device) + (seq_k - seq)
    key = torch.arange(seq_k, device=q.device)
    # With few queries a chunk's copies of K and V outweigh its scores.
    for b, h, rows in _chunks(batch, heads, max(seq, hd), max(seq_k, hd), chunk_scores):
        keys, values = (x[b][:, :, kv_head[h]].transpose(1, 2).to(precision) for x in (k, v))
        scores = (q[b, rows, h].transpose(1, 2).to(precision) @ keys.mT).mul_(scale)
        if softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        if causal or right >= 0:
            scores.masked_fill_(key > faced_key[rows, None] + (0 if causal else right), -torch.inf)
        if left >= 0:
            scores.masked_fill_(key < faced_key[rows, None] - left, -torch.inf)
        row_max = scores.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
        p = scores.sub_(row_max).exp_()
        row_sum = p.sum(-1, keepdim=True)
        divisor = row_sum.clamp(min=1)  # Only a row that sees no key has less.
        row_lse = row_max + row_sum.log()
        if sinks is not None:
            sink = sinks[h, None, None].to(precision)
            divisor = divisor + (sink - row_max).exp()
            row_lse = torch.logaddexp(row_lse, sink)
        exact = p @ values / divisor
        plain = (p.to(q.dtype).to(precision) @ values / divisor).to(q.dtype)
        o[b, rows, h] = exact.transpose(1, 2)
        lse[b, h, rows] = row_lse.squeeze(-1)
        plain_error[b, rows, h] = (plain - exact).norm(dim=-1).transpose(1, 2)
    if sinks is not None:
        plain_error.clamp_(min=_FLUSHED)
    return Reference(o, lse, plain_error)


def packed(sequences: Sequence[Reference]) -> Reference:
    """The references of a packed batch's sequences, end to end."""
    o, lse, plain_error = zip(*((each.o, each.lse, each.plain_error) for each in sequences), strict=True)
    return Reference(torch.cat(o, 1), torch.cat(lse, 2), torch.cat(plain_error, 1))


def reference_for(problem: Problem, call: Call) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Reference]:
    """`reference` as a function of Q, K and V, with the options of a call. It works in float64 if the call is small."""
    small = problem.batch * problem.heads * problem.seq * problem.seq_k <= _FLOAT64_UP_TO
    features: dict[str, Any] = {"window": problem.window, "softcap": problem.softcap, "sinks": call.get("sinks")}
    precision = torch.float64 if small else torch.float32
    return partial(reference, causal=problem.causal, scale=call["scale"], precision=precision, **features)


def right_answer(case: Case, call: Call) -> Reference:
    """The reference for a case of the gate, sequence by sequence if it is packed."""
    answer = reference_for(case.problem, call)
    if not case.problem.varlen:
        return answer(call["q"], call["k"], call["v"])
    queries, keys = case.starts
    parts = (call[name].tensor_split(starts[1:-1], 1) for name, starts in (("q", queries), ("k", keys), ("v", keys)))
    return packed([answer(*sequence) for sequence in zip(*parts, strict=True)])
