"""A backward pass in torch that rounds as a kernel does, and the ways in which such kernels have been wrong."""

import itertools
import math

import torch

from fmhatune_kernels.signature import signature_of

TILE = 64


class BackwardStandIn:
    """Follows the kernels' recipe in float32. `fault` names a mistake for it to make."""

    sm_count = 4

    def __init__(self, spec, fault=None):
        self.signature, self._spec, self._fault = signature_of(spec), spec, fault
        self._accumulators, self._runs = {}, 0

    def __call__(self, call):
        self._runs += 1
        sums = {name: torch.zeros(call[name].shape) for name in ("dq", "dk", "dv", "dsinks") if name in call}
        if self._fault == "a stale accumulator":
            sums["dq"] = self._accumulators.setdefault(call["q"].shape, sums["dq"])
        dense = [0, call["q"].shape[1]], [0, call["k"].shape[1]]
        starts = (call["starts_q"].tolist(), call["starts_k"].tolist()) if self._spec.varlen else dense
        for queries, keys in zip(*map(itertools.pairwise, starts), strict=True):
            for batch, head in itertools.product(range(len(call["q"])), range(call["q"].shape[2])):
                self._add_head(call, sums, batch, head, slice(*queries), slice(*keys))
        if self._fault == "another order on each run":
            sums["dq"] *= 1 + 2.0**-14 * self._runs
        for name, total in sums.items():
            call[name].copy_(total)

    def _add_head(self, call, sums, batch, head, rows, keys):
        group, dtype, scale = call["q"].shape[2] // call["k"].shape[2], call["q"].dtype, call["scale"]
        of_queries, of_keys = (batch, rows, head), (batch, keys, head // group)
        q, o, do = (call[name][of_queries].float() for name in ("q", "o", "do"))
        k, v = (call[name][of_keys].float() for name in ("k", "v"))
        lse, delta = call["lse"][batch, head, rows].nan_to_num(neginf=math.inf), (do * o).sum(-1)
        if call["has_dlse"] and self._fault != "no gradient from the LSE":
            delta = delta - call["dlse"][batch, head, rows]
        scores, factor, slope = q @ k.T, scale, 1.0
        if self._spec.softcap:
            scores, factor = (scores * (scale / call["softcap"])).tanh(), call["softcap"]
            slope = 1.0 if self._fault == "a lost slope of the cap" else 1 - scores.square()
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
        visible = (ahead >= -call["left"]) & (ahead <= call["right"])
        p = (scores * (factor / math.log(2)) - lse[:, None] / math.log(2)).exp2().where(visible, 0.0)
        ds = (p * (do @ v.T - delta[:, None]) * slope).to(dtype).float()
        sums["dv"][of_keys] += p.to(dtype).float().T @ do
        if not (self._fault == "a grouped head missing from dK" and head % group == 1):
            sums["dk"][of_keys] += ds.T @ q * (1.0 if self._fault == "a lost scale" else scale)
        if self._fault == "a dropped tile of dQ":
            ds[-1:, :TILE] = 0
        sums["dq"][of_queries] += ds @ k * scale
        if self._fault == "a gradient for rows that see no key":
            sums["dq"][of_queries] += 1e-6 * ~visible.any(-1, keepdim=True)
        if self._spec.sinks and not (self._fault == "a batch missing from the sinks" and batch):
            sums["dsinks"][head] -= ((call["sinks"][head] - lse).exp() * delta).sum()
