"""Attention sinks and a head size of V that differs from Q's, on inputs with known answers.

They run in the emulator for both architectures, and on a GPU. The gate's cases for them are in test_extras.py.
"""

import itertools
import math

import pytest
import torch

from fmhatune.catalog.families import family_of
from fmhatune.host import machine
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune_kernels.problem import Spec
from support.attention_cases import attention_by
from support.samples import default, with_extras

ARCHS = ("sm90", "sm100")
SINKS, NARROW_V = Spec(64, "bf16", True, sinks=True), Spec(192, "bf16", True, hd_v=128)
HUGE = torch.finfo(torch.float32).max


def sampled(arch, spec):
    return next(variant for variant in with_extras(arch) if variant.spec == spec)


@pytest.fixture(
    params=[*(pytest.param(arch, marks=pytest.mark.dsl) for arch in ARCHS), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def attend(request, provider):
    """Causal attention on CPU tensors, which gives O and the LSE."""
    on_gpu = request.param == "gpu"
    arch, device = (machine.gpu_arch(), "cuda") if on_gpu else (request.param, "cpu")

    def kernel_for(spec):
        variant = sampled(arch, spec) if spec in (SINKS, NARROW_V) else default(arch, spec.hd, causal=True)
        return (GpuKernel if on_gpu else EmulatedKernel)(provider.fetch(variant).folder)

    def attend(q, k, v, sinks=None):
        vectors = {} if sinks is None else {"sinks": torch.tensor(sinks, dtype=torch.float32, device=device)}
        o, lse = attention_by(kernel_for)(*(each.to(device, torch.bfloat16) for each in (q, k, v)), True, **vectors)
        return o.cpu().float(), lse.cpu()

    return attend


def test_the_last_channel_of_a_head_of_192_weighs_values_of_128(attend):
    q, k, v = torch.zeros(1, 1, 1, 192), torch.zeros(1, 2, 1, 192), torch.zeros(1, 2, 1, 128)
    q[..., 191] = k[:, 1, :, 191] = 4
    v[:, 1] = 1
    o, _ = attend(q, k, v)
    torch.testing.assert_close(o, torch.full((1, 1, 1, 128), 0.7604), atol=2**-8, rtol=0)


def test_each_query_head_has_its_own_sink_which_is_not_scaled(attend):
    """Three keys score 0 and have the value 1, so a sink of ln(n) counts as n more keys with the value 0."""
    q, k = torch.zeros(2, 1, 4, 64), torch.zeros(2, 3, 2, 64)
    more_keys = torch.tensor([1.0, 3, 9, 0])
    o, lse = attend(q, k, k + 1, more_keys.log().tolist())
    assert torch.equal(o, torch.tensor([0.75, 0.5, 0.25, 1])[:, None].expand_as(o))
    torch.testing.assert_close(lse, (3 + more_keys).log()[:, None].expand_as(lse), atol=2e-4, rtol=0)


def test_a_row_that_sees_no_key_has_its_sink_as_its_lse(attend):
    sinks = [-math.inf, -HUGE, -200.0, 0.7, HUGE]
    v = torch.ones(1, 2, 1, 64)
    o, lse = attend(torch.ones(1, 300, 5, 64), v, v, sinks)
    assert not o[:, :298].any()
    assert torch.equal(lse[0, :, :298], torch.tensor(sinks)[:, None].expand(5, 298))


def test_a_sink_of_minus_infinity_or_far_below_the_scores_is_no_sink(attend):
    q, k, v = torch.randn(3, 1, 420, 3, 64, generator=torch.Generator().manual_seed(0))
    o, lse = attend(q, k, v, [-math.inf, -HUGE, -1e4])
    expected_o, expected_lse = attend(q, k, v)
    assert torch.equal(o, expected_o)
    torch.testing.assert_close(lse, expected_lse, atol=1e-5, rtol=0)


@pytest.mark.parametrize("offset", [0, 4096, -4096])
def test_a_sink_anywhere_beside_scores_that_rise_past_a_stale_row_max(attend, offset):
    """The first keys, which are taken last, score 5 or 16 more than the rest: less than moves a lazy or a speculative
    `row_max`. The sinks lie below it, between it and the true maximum, and far above both."""
    sinks = [offset + above for above in (-300, 3, 10, 21, 60, 300)] + [HUGE]
    q, k = torch.zeros(1, 2, len(sinks), 64), torch.zeros(1, 500, 1, 64)
    q[..., 0], k[..., 0] = 8, offset
    q[:, 0, :, 1], q[:, 1, :, 1], k[:, :100, :, 1] = 8 * 5, 8 * 16, 1
    o, lse = attend(q, k, torch.ones_like(k), sinks)
    scores = (q[0, :, 0].double() @ k[0, :, 0].double().T) / 8
    scores[0, -1] = -math.inf
    of_keys = scores.logsumexp(-1)
    expected_lse = torch.logaddexp(of_keys, torch.tensor(sinks, dtype=torch.float64)[:, None])
    torch.testing.assert_close(lse[0].double(), expected_lse, atol=2e-4, rtol=3e-7)
    torch.testing.assert_close(o[0, :, :, 0].double(), (of_keys - expected_lse).exp().T, atol=1e-30, rtol=0.01)


@pytest.mark.dsl
@pytest.mark.parametrize("arch", ARCHS)
def test_the_defaults_spill_nothing(compiler, arch):
    assert [compiler.fetch(sampled(arch, spec)).resources.spill_bytes for spec in (SINKS, NARROW_V)] == [0, 0]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_pair_of_head_sizes_has_a_legal_default_that_counts_both(arch):
    family, sizes = family_of(arch), range(8, 257, 8)
    for hd, hd_v, causal, varlen in itertools.product(sizes, sizes, (False, True), (False, True)):
        spec = Spec(hd, "bf16", causal, varlen=varlen, hd_v=None if hd_v == hd else hd_v)
        kernel = family.cost_of(spec, family.default(spec))
        padding = kernel.work.mma_flops / (2 * kernel.rows * kernel.keys) - (hd + hd_v)
        assert 0 <= padding < 2 * 64, spec
