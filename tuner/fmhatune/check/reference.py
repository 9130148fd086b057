"""Attention by its definition, sharing nothing with the kernels, in chunks so that long sequences fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

_CHUNK_SCORES = 2**26


@dataclass(frozen=True)
class Reference:
    """`plain_error` is, for each row, how far from `o` a correct kernel lands that rounds P and O to 16 bits."""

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
) -> Reference:
    (batch, seq, heads, hd), (_, seq_k, kv_heads, _) = q.shape, k.shape
    o = q.new_zeros(q.shape, dtype=precision)
    lse = q.new_full((batch, heads, seq), -torch.inf, dtype=precision)
    plain_error = q.new_zeros((batch, seq, heads), dtype=precision)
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
        peak = scores.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        divisor = total.clamp(min=1)  # Only a row that sees no key has less.
        exact = weights @ values / divisor
        plain = (weights.to(q.dtype).to(precision) @ values / divisor).to(q.dtype)
        o[b, rows, h] = exact.transpose(1, 2)
        lse[b, h, rows] = (peak + total.log()).squeeze(-1)
        plain_error[b, rows, h] = (plain - exact).norm(dim=-1).transpose(1, 2)
    return Reference(o, lse, plain_error)


def end_to_end(parts: Sequence[Reference]) -> Reference:
    """That of a packed batch, from those of its sequences."""
    o, lse, plain_error = zip(*((part.o, part.lse, part.plain_error) for part in parts), strict=True)
    return Reference(torch.cat(o, 1), torch.cat(lse, 2), torch.cat(plain_error, 1))
