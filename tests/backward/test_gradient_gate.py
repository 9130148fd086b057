"""The gate for gradients: its reference is autograd's, it passes a plain backward pass, and it rejects wrong ones."""

from functools import cache

import pytest
import torch

from fmhatune.check.gate import Gate
from fmhatune.operations import bytes_of, flops_of
from fmhatune.operations.backward import checks
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Problem, Spec
from support.backward_standins import BackwardStandIn

CPU = torch.device("cpu")
CAUSAL = Spec(64, "bf16", True, backward=True)
EVERYTHING = Spec(40, "fp16", False, True, True, True, sinks=True, hd_v=24, backward=True, deterministic=True)
SINKS = Spec(32, "bf16", True, softcap=True, sinks=True, backward=True)


@cache
def gate_of(spec):
    return Gate(checks.hard_cases(spec), CPU)


def test_the_reference_is_the_gradient_of_the_definition():
    problem = Problem(16, 9, 7, 2, 4, 2, lse=True, window=(3, 1), softcap=2.0, sinks=True, hd_v=8, backward=True)
    case = Case("small", problem, scale=0.4)
    call = checks.make_call(case, CPU)
    q, k, v, sinks = leaves = [call[name].double().requires_grad_() for name in ("q", "k", "v", "sinks")]
    scores = 2.0 * (torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, 2)) * 0.4 / 2.0).tanh()
    ahead = torch.arange(7) - torch.arange(9)[:, None] + 2
    scores = scores.masked_fill((ahead < -3) | (ahead > 1), -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, 9, 1)], -1)
    o = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1)[..., :-1], v.repeat_interleave(2, 2))
    expected = torch.autograd.grad((o, scores.logsumexp(-1)), leaves, (call["do"].double(), call["dlse"].double()))
    answer = checks.right_answer(case, call)
    for name, gradient in zip(("dq", "dk", "dv", "dsinks"), expected, strict=True):
        torch.testing.assert_close(answer[name].exact, gradient, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("spec", [CAUSAL, EVERYTHING, SINKS, Spec(128, "fp16", False, backward=True)], ids=str)
def test_a_plain_backward_pass_is_accepted(spec):
    verdict = gate_of(spec).judge(BackwardStandIn(spec))
    assert verdict.status == "ok", verdict.detail


@pytest.mark.parametrize(
    ("spec", "fault", "message"),
    [
        (CAUSAL, "a dropped tile of dQ", "dQ"),
        (CAUSAL, "a grouped head missing from dK", "grouped heads: dK"),
        (CAUSAL, "a lost scale", "dK"),
        (CAUSAL, "a stale accumulator", "dQ"),
        (CAUSAL, "no gradient from the LSE", "dQ"),
        (CAUSAL, "a gradient for rows that see no key", "dQ is off in 258 of"),
        (SINKS, "a lost slope of the cap", "dQ"),
        (SINKS, "a batch missing from the sinks", "the sinks' gradient"),
        (EVERYTHING, "another order on each run", "two runs on the same inputs differ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_backward_pass_is_rejected(spec, fault, message):
    verdict = gate_of(spec).judge(BackwardStandIn(spec, fault))
    assert verdict.status == "wrong"
    assert message in verdict.detail


def test_runs_may_differ_unless_the_kernel_is_deterministic():
    assert gate_of(CAUSAL).judge(BackwardStandIn(CAUSAL, "another order on each run")).status == "ok"


def test_the_work_is_five_gemms_to_the_forward_two():
    forward, backward = Problem.of(128, 1024), Problem.of(128, 1024, backward=True)
    assert flops_of(backward) == 2.5 * flops_of(forward)
    assert bytes_of(backward) == 2 * bytes_of(forward)
