"""Wrong stand-ins, written in PyTorch, that the gate must reject."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fmhatune.check.gate import Gate as RealGate
from fmhatune.operations.forward.cases import hard_cases, make_call
from fmhatune.operations.forward.reference import reference
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import signature_of

CPU = torch.device("cpu")


class Values(SimpleNamespace):
    """A call's values as attributes."""

    def _replace(self, **changes):
        return Values(**{**vars(self), **changes})


@dataclass
class StandIn:
    function: object
    signature: tuple
    sm_count: int = 4

    def __call__(self, call):
        self.function(Values(**call))


class Gate(RealGate):
    def judge(self, function, workspace=()):
        return super().judge(StandIn(function, (*signature_of(self.cases[0].case.problem.spec), *workspace)))


def attention(causal=False, keys=lambda x: x, offset=None, stable=True, head_of=None):
    """A right kernel, unless an argument says otherwise."""

    def kernel(call):
        heads, kv_heads = torch.arange(call.q.shape[2]), call.k.shape[2]
        kv_head = head_of(heads, kv_heads) if head_of else heads // (len(heads) // kv_heads)
        q, k, v = (
            x.transpose(1, 2).float() for x in (call.q, keys(call.k)[:, :, kv_head], keys(call.v)[:, :, kv_head])
        )
        scores = q @ k.mT * call.scale
        if causal:
            seen = torch.ones(scores.shape[2:], dtype=bool).tril(k.shape[2] - q.shape[2] if offset is None else offset)
            scores = scores.masked_fill(~seen, -math.inf)
        peak = scores.amax(-1, keepdim=True).clamp(min=-1e30) * stable
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        o = weights.to(call.q.dtype).float() @ v * torch.where(total == 0, 0, 1 / total)
        call.o.copy_(o.transpose(1, 2))
        if call.store_lse:
            call.lse.copy_((peak + total.log()).squeeze(-1))

    return kernel


def then(spoil, causal=False):
    def kernel(call):
        attention(causal)(call)
        spoil(call)

    return kernel


def gate(seq_k=512, causal=False):
    return Gate([Case("the problem", Problem.of(64, 64, seq_k, 1, 2, causal=causal, lse=True))], CPU)


def beside(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


@pytest.mark.parametrize("hd", [64, 256])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_right_kernel_passes(hd, dtype, causal):
    verdict = Gate(hard_cases(Spec(hd, dtype, causal)), CPU).judge(attention(causal))
    assert verdict.status == "ok"
    assert 0 < verdict.rel_error < {"bf16": 0.003, "fp16": 0.0004}[dtype]


@pytest.mark.parametrize(
    ("seq_k", "kernel"),
    [
        (4096, then(lambda call: call.o.mul_(1.05))),
        (4000, attention(keys=lambda x: torch.cat([x, torch.zeros_like(x[:, :96])], 1))),
        (32768, attention(keys=lambda x: x[:, 128:])),
        (32768, then(lambda call: call.o.zero_())),
    ],
    ids=["5% too large", "unmasked padding", "a dropped tile", "zeros"],
)
def test_what_allclose_accepts_is_rejected(seq_k, kernel):
    the_gate = gate(seq_k)
    assert the_gate.judge(attention()).status == "ok"
    verdict = the_gate.judge(kernel)
    assert verdict.status == "wrong"
    assert "relative error" in verdict.detail


SPOILERS = {
    "1 of 128 rows, first at batch 0, row 9, head 1": lambda call: call.o[0, 9, 1].mul_(1.03),
    "not finite": lambda call: call.o[0, 0, 0, 0].fill_(math.inf),
    "LSE is off": lambda call: call.lse.div_(math.log(2)),
    "outside its outputs": lambda call: beside(call.o, call.o.numel()).zero_(),
    "it wrote outside": lambda call: beside(call.lse, -1).zero_(),
    "wrote to K": lambda call: call.k[0, 0, 0, 0].add_(1),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_a_small_fault_is_named_and_does_not_spoil_the_next_kernel(cause):
    the_gate = gate()
    verdict = the_gate.judge(then(SPOILERS[cause]))
    assert verdict.status == "wrong"
    assert cause in verdict.detail
    assert the_gate.judge(attention()).status == "ok"


def test_an_earlier_output_does_not_hide_a_partial_write():
    def half(call):
        attention()(call._replace(q=call.q[:, :32], o=call.o[:, :32], lse=call.lse[..., :32]))

    the_gate = gate()
    assert the_gate.judge(attention()).status == "ok"
    assert "unwritten or not finite in 64 of 128 rows" in the_gate.judge(half).detail


def test_two_runs_must_agree():
    flips = iter([0, 1])
    kernel = then(lambda call: call.o.view(torch.int16)[0, 0, 0, 0].bitwise_xor_(next(flips)))
    assert "two runs" in gate().judge(kernel).detail


def _ignores_strides(call):
    attention(True)(call._replace(q=call.q.as_strided(call.q.shape, call.q.contiguous().stride())))


HARD = {
    "long and ragged": attention(True, offset=0),
    "strided, grouped heads": attention(True, head_of=lambda heads, kv_heads: heads % kv_heads),
    "strided": _ignores_strides,
    "more queries than keys": then(lambda call: call.lse.clamp_(min=-1e30), causal=True),
    "extreme scores": attention(True, stable=False),
    "one query, no LSE": lambda call: attention(True)(call._replace(store_lse=True)),
}


@pytest.mark.parametrize("case", HARD)
def test_each_hard_case_catches_its_fault(case):
    verdict = Gate(hard_cases(Spec(64, "bf16", True)), CPU).judge(HARD[case])
    assert verdict.status == "wrong"
    assert verdict.detail.startswith(case)


@pytest.mark.parametrize("chunk", [1, 5000, 50000, 2**26])
def test_the_reference_agrees_with_torch_in_chunks_of_any_size(chunk):
    q, k, v = map(make_call(Case("", Problem(64, 37, 90, 3, 4, 2)), CPU).get, "qkv")
    wide = [x.transpose(1, 2).double() for x in (q, k, v)]
    mask = torch.ones(37, 90, dtype=bool).tril(53)
    expected = scaled_dot_product_attention(*wide, mask, scale=0.3, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(reference(q, k, v, True, 0.3, torch.float64, chunk).o, expected)
