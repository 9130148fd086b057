"""Attention's gradients by their definition, sharing nothing with the kernels, in chunks so that long sequences fit.

The exact gradients depend on Q, K, V and the sinks alone. Beside them stands the error of a plain 16-bit backward
pass: one that starts from the rounded O and LSE, and rounds P, dS and its results.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fmhatune.launch.call import Call
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem

_CHUNK_SCORES = 2**24
_FLOAT64_UP_TO = 2**24  # scores
# A few roundings in float32. They decide where 16 bits do not: in dP - D when a row has one key, and in a huge S - LSE.
_FLOAT32_NOISE = 2.0**-22
_FLUSHED = 2.0**-110  # A GPU's exp2 gives 0 below 2^-126, and dS is some hundred times P.


class Gradient(NamedTuple):
    """A right gradient, and the error of a plain 16-bit backward pass in each of its rows."""

    exact: torch.Tensor
    plain_error: torch.Tensor


class _Sum:
    """A gradient as its chunks are added up: exactly, as a plain kernel would, and with the variance of its error.

    One row's plain error may be small by luck, so each row is also allowed the error to be expected of it.
    """

    def __init__(self, like: torch.Tensor, precision: torch.dtype) -> None:
        self._dtype = like.dtype
        self._exact, self._plain = (torch.zeros(like.shape, dtype=precision, device=like.device) for _ in range(2))
        self._variance = torch.zeros(like.shape[:-1], dtype=precision, device=like.device)

    def add(self, where: tuple[int, slice, int], left: "_Factor", right: torch.Tensor) -> None:
        self._exact[where] += left.exact @ right
        self._plain[where] += left.plain @ right
        self._variance[where] += left.noise.square() @ right.square().sum(-1)

    def gradient(self) -> Gradient:
        seen = (self._plain.to(self._dtype) - self._exact).norm(dim=-1)
        return Gradient(self._exact, torch.maximum(seen, self._variance.sqrt()))


class _Factor(NamedTuple):
    """P or dS: exact, as a plain kernel gives it to a GEMM, and the error to be expected in each element."""

    exact: torch.Tensor
    plain: torch.Tensor
    noise: torch.Tensor

    @classmethod
    def rounded(cls, exact: torch.Tensor, plain: torch.Tensor, noise: torch.Tensor, dtype: torch.dtype) -> "_Factor":
        limits = torch.finfo(dtype)
        underflow = exact.abs().clamp(max=max(limits.smallest_normal * limits.eps / 2, _FLUSHED))
        return cls(exact, plain.to(dtype).to(exact.dtype), noise + exact.abs() * (limits.eps / 4) + underflow)

    @property
    def transposed(self) -> "_Factor":
        return _Factor(self.exact.T, self.plain.T, self.noise.T)


@dataclass
class _Backward:
    """The gradients of one call, added up over chunks of one head's queries."""

    problem: Problem
    call: Call
    precision: torch.dtype

    def __post_init__(self) -> None:
        self._sums = {f"d{name}": _Sum(self.call[name], self.precision) for name in "qkv"}
        # For each head: the sink's exact gradient, a plain kernel's, and the float32 noise in that.
        self._dsinks = self.call["q"].new_zeros((3, self.call["q"].shape[2]), dtype=self.precision)

    def add_sequence(self, batch: int, queries: slice, keys: slice) -> None:
        step = max(_CHUNK_SCORES // max(keys.stop - keys.start, 1), 1)
        for head, first in itertools.product(range(self.problem.heads), range(queries.start, queries.stop, step)):
            rows = slice(first, min(first + step, queries.stop))
            self._add_chunk(batch, head, rows, keys, self._visible(rows, queries, keys))

    def _visible(self, rows: slice, queries: slice, keys: slice) -> torch.Tensor:
        device, (left, right) = self.call["q"].device, self.problem.reach
        faced_key = torch.arange(rows.start, rows.stop, device=device) + (keys.stop - queries.stop)
        ahead: torch.Tensor = torch.arange(keys.start, keys.stop, device=device) - faced_key[:, None]
        return ahead.ge(-left) & ahead.le(right)

    def _add_chunk(self, batch: int, head: int, rows: slice, keys: slice, visible: torch.Tensor) -> None:
        call, scale, softcap = self.call, self.call["scale"], self.problem.softcap
        of_queries, of_keys = (batch, rows, head), (batch, keys, head * self.problem.kv_heads // self.problem.heads)
        q, given_o, do = (call[name][of_queries].to(self.precision) for name in ("q", "o", "do"))
        k, v = (call[name][of_keys].to(self.precision) for name in ("k", "v"))
        given_lse = call["lse"][batch, head, rows, None].to(self.precision).nan_to_num(neginf=0.0)
        dlse = call["dlse"][batch, head, rows, None].to(self.precision) if call.get("has_dlse") else 0.0

        scores, slope = q @ k.T * scale, q.new_ones(())
        if softcap:
            tanh = (scores / softcap).tanh()
            scores, slope = softcap * tanh, 1 - tanh.square()
        # The sink is one more column of scores, with a value of zeros. Without sinks it is never seen.
        sink = call["sinks"][head].to(self.precision) if self.problem.sinks else q.new_tensor(-torch.inf)
        scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sink.expand(len(q), 1)], 1)
        v = torch.cat([v, v.new_zeros((1, v.shape[1]))])
        p, dp = scores.softmax(-1).nan_to_num(0.0), do @ v.T
        ds = p * (dp - (p * dp).sum(-1, keepdim=True) + dlse)

        plain_p = (scores - given_lse).exp()
        plain_ds = plain_p * (dp - (do * given_o).sum(-1, keepdim=True) + dlse)
        p_noise = _FLOAT32_NOISE * (1 + given_lse.abs())
        dp_noise = _FLOAT32_NOISE * do.norm(dim=-1, keepdim=True) * (v.norm(dim=-1) + given_o.norm(dim=-1)[:, None])
        ds_noise = p_noise * ds.abs() + p * dp_noise

        dtype = call["q"].dtype
        p_factor = _Factor.rounded(p[:, :-1], plain_p[:, :-1], p_noise * p[:, :-1], dtype)
        ds_factor = _Factor.rounded(ds[:, :-1] * slope, plain_ds[:, :-1] * slope, ds_noise[:, :-1], dtype)
        self._sums["dv"].add(of_keys, p_factor.transposed, do)
        self._sums["dk"].add(of_keys, ds_factor.transposed, q * scale)
        self._sums["dq"].add(of_queries, ds_factor, k * scale)
        self._dsinks[:, head] += torch.stack([each[:, -1].sum() for each in (ds, plain_ds, ds_noise)])

    def gradients(self) -> dict[str, Gradient]:
        gradients = {name: each.gradient() for name, each in self._sums.items()}
        if self.problem.sinks:
            exact, plain, noise = self._dsinks
            gradients["dsinks"] = Gradient(exact, (plain - exact).abs() + noise + _FLUSHED)
        return gradients


def right_answer(case: Case, call: Call) -> dict[str, Gradient]:
    """The gradients for a case of the gate, by their names in the signature. They are float64 if the case is small."""
    problem = case.problem
    small = problem.batch * problem.heads * problem.seq * problem.seq_k <= _FLOAT64_UP_TO
    backward = _Backward(problem, call, torch.float64 if small else torch.float32)
    if problem.varlen:
        for queries, keys in zip(*map(itertools.pairwise, case.starts), strict=True):
            backward.add_sequence(0, slice(*queries), slice(*keys))
    else:
        for batch in range(problem.batch):
            backward.add_sequence(batch, slice(0, problem.seq), slice(0, problem.seq_k))
    return backward.gradients()
