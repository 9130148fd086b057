from dataclasses import replace
from functools import cache

import pytest
import torch

from fmhatune.check.gate import Gate
from fmhatune.host import machine
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune.operations.forward.cases import hard_cases, problem_for
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import HEAD_SIZES
from support.attention_cases import CASES, attention_by
from support.samples import default, gpu_sample, name

pytestmark = pytest.mark.gpu
ARCH = machine.gpu_arch()
CUDA = torch.device("cuda")


@cache
def gate(spec):
    """With more tiles than the card has SMs, and with rows that see no key in several tiles of a block."""
    shapes = {"many tiles": (1501, 2303, 3, 12, 4), "few keys": (2050, 100, 5, 7, 7), "one key": (300, 1, 1, 1, 1)}
    cases = [
        Case(
            title, replace(problem_for(spec, seq, seq_k, (700, 90), 20.0), batch=batch, heads=heads, kv_heads=kv_heads)
        )
        for title, (seq, seq_k, batch, heads, kv_heads) in shapes.items()
    ]
    return Gate([*cases, *hard_cases(spec)], CUDA)


def judge(provider, variant):
    artifact = provider.fetch(variant)
    assert artifact.error is None
    verdict = gate(variant.spec).judge(GpuKernel(artifact.folder))
    return verdict.status, verdict.detail


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("hd", HEAD_SIZES)
def test_default_configs(provider, hd, dtype, causal):
    assert judge(provider, default(ARCH, hd, dtype, causal)) == ("ok", None)


@pytest.mark.parametrize("variant", gpu_sample(ARCH)[12:] if ARCH else [], ids=name)
def test_every_knob_value(provider, variant):
    assert judge(provider, variant) == ("ok", None)


@pytest.mark.parametrize("case", CASES)
def test_known_answers(provider, case):
    case(attention_by(lambda s: GpuKernel(provider.fetch(default(ARCH, s.hd, s.dtype, s.causal)).folder)), CUDA)
