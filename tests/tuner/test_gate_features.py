"""Stand-ins that get one feature slightly wrong, and that the gate's hard cases must reject."""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch

from fmhatune.check.gate import Gate
from fmhatune.operations.forward.cases import hard_cases
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.signature import Argument, signature_of

WINDOW, CAP = Spec(64, "bf16", False, window=True), Spec(64, "bf16", True, softcap=True)
PACKED = Spec(64, "bf16", True, varlen=True)


@dataclass
class Kernel:
    """Right, but for the one `fault`."""

    spec: Spec
    fault: str | None = None
    workspace: tuple = ()
    sm_count = 4

    @property
    def signature(self):
        return (*signature_of(self.spec), *self.workspace)

    def _capped(self, scores, cap, scale):
        if not self.spec.softcap or self.fault == "no cap":
            return scores * scale
        if self.fault == "cap before the scale":
            return cap * (scores / cap).tanh() * scale
        if self.fault == "tanh of 11 bits":
            return cap * (scores * scale / cap).tanh().half().float()
        return (scores * scale).clamp(-cap, cap) if self.fault == "clamp" else cap * (scores * scale / cap).tanh()

    def _hidden(self, call, seq, seq_k):
        left, right = call["left"] + (self.fault == "left + 1"), call["right"] + (self.fault == "right + 1")
        left -= self.fault == "left - 1"
        if self.fault == "sides swapped":
            left, right = right, left
        ahead = torch.arange(seq_k) - torch.arange(seq)[:, None] - (0 if self.fault == "top left" else seq_k - seq)
        return (ahead < -left) | (ahead > right)

    def _sequence(self, call, queries, keys):
        group = call["q"].shape[2] // call["k"].shape[2]
        q = call["q"][:, queries].transpose(1, 2).float()
        k, v = (call[name][:, keys].repeat_interleave(group, 2).transpose(1, 2).float() for name in "kv")
        scores = self._capped(q @ k.mT, call["softcap"], call["scale"])
        scores = scores.masked_fill(self._hidden(call, *scores.shape[2:]), -math.inf)
        if self.fault == "cap after the mask":
            scores = scores.clamp(min=-call["softcap"])
        lse = scores.double().logsumexp(-1, keepdim=True)
        call["o"][:, queries] = ((scores - lse).exp().nan_to_num().float() @ v).transpose(1, 2)
        if call["store_lse"]:
            call["lse"][..., queries] = lse.squeeze(-1)

    def __call__(self, call):
        if not self.spec.varlen:
            return self._sequence(call, slice(None), slice(None))
        starts_k = call["starts_q" if self.fault == "the starts of Q for K" else "starts_k"]
        spans = zip(*(itertools.pairwise(starts.tolist()) for starts in (call["starts_q"], starts_k)), strict=True)
        for number, (queries, (first, end)) in enumerate(spans):
            if (self.fault == "32 sequences" and number >= 32) or (self.fault == "no keys, no write" and first == end):
                continue
            first = max(first - (self.fault == "a neighbour's key"), 0)
            self._sequence(call, slice(*queries), slice(first, end))
        return None


FAULTS = {
    WINDOW: ["left + 1", "left - 1", "right + 1", "sides swapped", "top left"],
    CAP: ["no cap", "cap before the scale", "clamp", "tanh of 11 bits", "cap after the mask"],
    PACKED: ["the starts of Q for K", "32 sequences", "no keys, no write", "a neighbour's key", "top left"],
}


@pytest.mark.parametrize("spec", FAULTS, ids=str)
def test_the_right_kernel_passes_and_each_faulty_one_fails(spec):
    gate = Gate(hard_cases(spec), torch.device("cpu"))
    verdicts = {fault: gate.judge(Kernel(spec, fault)).status for fault in (None, *FAULTS[spec])}
    assert verdicts == {None: "ok", **dict.fromkeys(FAULTS[spec], "wrong")}


@dataclass
class WithWorkspace(Kernel):
    def __call__(self, call):
        scratch = call["scratch"]
        assert scratch.shape == (call["sm_count"], *call["q"].shape[1:3], 2)
        if self.fault != "stale":
            scratch.zero_()
        if self.fault == "overrun":
            scratch.as_strided((1,), (1,), scratch.storage_offset() + scratch.numel()).zero_()
        super().__call__(call)
        call["o"].add_(scratch[0, ..., :1])


@pytest.mark.parametrize(("fault", "cause"), [(None, None), ("stale", "not finite"), ("overrun", "its workspace")])
def test_a_workspace_is_sized_by_name_poisoned_and_guarded(fault, cause):
    workspace = (Argument("scratch", "workspace", "float32", ("sm_count", "seq", "heads", 2)),)
    verdict = Gate(hard_cases(WINDOW), torch.device("cpu")).judge(WithWorkspace(WINDOW, fault, workspace))
    assert verdict.detail is None if cause is None else cause in verdict.detail
