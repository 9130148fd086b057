"""Faults that other attention kernels have had, as inputs with known answers.

Each takes `attend(q, k, v, causal)`, which returns O and LSE, and the device that its tensors belong on.
"""

import math

import torch

from fmhatune.launch.call import completed, tma_can_read
from fmhatune.operations.forward.arguments import Options, problem_of, scalars_of


def call_of(kernel_for, options, **inputs):
    """The kernel for the inputs' spec, and its call with new outputs."""
    problem = problem_of(inputs, options)
    kernel = kernel_for(problem.spec)
    return kernel, completed(kernel.signature, {**inputs, **scalars_of(problem, options.scale)}, kernel.sm_count)


def attention_by(kernel_for):
    """An `attend` from a function that gives the kernel for a spec."""

    def attend(q, k, v, causal=False, **vectors):
        assert all(map(tma_can_read, (q, k, v))), "a public call would copy an input"
        kernel, call = call_of(kernel_for, Options(causal, lse=True), q=q, k=k, v=v, **vectors)
        kernel(call)
        return call["o"], call["lse"]

    return attend


def _rows(values, device, dtype=torch.bfloat16):
    return torch.tensor(values, dtype=dtype, device=device)[None, :, None, None].repeat(1, 1, 2, 64)


def _random(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device, torch.bfloat16)


def causal_with_unequal_lengths(attend, device):
    q, v = _rows([0] * 3, device, torch.float16), _rows(range(128), device, torch.float16)
    o, _ = attend(q, torch.ones_like(v), v, causal=True)
    assert torch.equal(o, _rows([62.5, 63, 63.5], device, torch.float16))


def lengths_that_are_no_multiple_of_the_tile(attend, device):
    for length in (1, 64, 127, 129):
        ones = _rows([1] * length, device)
        o, lse = attend(torch.zeros_like(ones), ones, ones)
        assert torch.equal(o, ones)
        torch.testing.assert_close(lse, torch.full_like(lse, math.log(length)), atol=2e-4, rtol=0)


def rows_that_see_no_key(attend, device):
    v = _rows([1, 3], device)
    o, lse = attend(_rows([0] * 5, device), v, v, causal=True)
    assert torch.equal(o, _rows([0, 0, 0, 1, 2], device))
    expected = torch.tensor([-math.inf] * 3 + [0, math.log(2)], device=device)
    torch.testing.assert_close(lse, expected.expand_as(lse), atol=2e-4, rtol=0)


def _as_the_contiguous_copy(attend, views):
    o, lse = attend(*views)
    expected_o, expected_lse = attend(*(view.contiguous() for view in views))
    assert o.isfinite().all()
    assert torch.equal(o, expected_o)
    assert torch.equal(lse, expected_lse)


def offsets_past_32_bits(attend, device):
    storage = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=device)
    fused = storage.as_strided((3, 3, 128, 2, 64), (2**14, 2**30, 128, 64, 1))
    fused.copy_(_random(device, *fused.shape))
    _as_the_contiguous_copy(attend, fused.unbind())


def views(attend, device):
    _as_the_contiguous_copy(attend, _random(device, 3, 2, 2, 150, 64).transpose(2, 3).unbind())
    _as_the_contiguous_copy(attend, _random(device, 2, 150, 3, 2, 64).unbind(2))


CASES = [
    causal_with_unequal_lengths,
    lengths_that_are_no_multiple_of_the_tile,
    rows_that_see_no_key,
    offsets_past_32_bits,
    views,
]
