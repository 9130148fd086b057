"""Scores that defeat the softmax's short cuts: huge ones, and ones that rise after a row's maximum has been guessed."""

import math

import pytest
import torch

from fmhatune.devices.emulator_worker import check
from fmhatune.host import machine
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune.records import Variant
from support.attention_cases import attention_by
from support.samples import default

pytestmark = pytest.mark.dsl


@pytest.fixture(params=["sm90", "sm100", pytest.param("card", marks=pytest.mark.gpu)])
def attend(request, compiler):
    on_card = request.param == "card"
    arch, kernel = (machine.gpu_arch(), GpuKernel) if on_card else (request.param, EmulatedKernel)

    def with_knobs(knobs, *inputs):
        def kernel_for(spec):
            config = default(arch, spec.hd, spec.dtype, spec.causal).config
            return kernel(compiler.fetch(Variant(arch, spec, {**config, **knobs})).folder)

        outputs = attention_by(kernel_for)(*(each.cuda() if on_card else each for each in inputs))
        return [each.cpu() for each in outputs]

    return with_knobs


def rows(values, dtype, hd=64):
    return torch.tensor(values, dtype=dtype)[None, :, None, None].repeat(1, 1, 1, hd)


@pytest.mark.parametrize("size", [20_000, 50_000, -20_000])
@pytest.mark.parametrize("keys", [3, 384])
@pytest.mark.parametrize(
    ("dtype", "knobs"), [(torch.bfloat16, {}), (torch.float16, {}), (torch.bfloat16, {"rescale": "lazy"})]
)
def test_equal_huge_scores_weigh_the_same(attend, dtype, knobs, keys, size):
    q, k, v = rows([abs(size)], dtype), rows([size] * keys, dtype), rows([1, 2, 3] * (keys // 3), dtype)
    o, lse = attend(knobs, q, k, v)
    assert torch.equal(o, torch.full_like(o, 2))
    assert lse.item() == pytest.approx(8 * q[0, 0, 0, 0].item() * k[0, 0, 0, 0].item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_with_scores_of_every_size_may_be_neighbours(attend, dtype):
    q, k = rows([2 ** (row / 2 - 8) for row in range(47)], dtype), rows([1000] * 384, dtype)
    o, _ = attend({}, q, k, rows([1, 2, 3] * 128, dtype))
    torch.testing.assert_close(o, torch.full_like(o, 2), atol=0, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("rise", [5, 12, 25, 100, 3000])
@pytest.mark.parametrize("key", [0, 5, 127, 200, 300, 383])
@pytest.mark.parametrize(("hd", "dtype"), [(64, torch.float16), (128, torch.bfloat16), (256, torch.bfloat16)])
def test_one_key_may_tower_over_the_others_anywhere(attend, hd, dtype, key, rise):
    chance = torch.Generator().manual_seed(key)
    q, k, v = (torch.randn(1, length, 1, hd, generator=chance) for length in (40, 384, 384))
    q[..., 0], k[..., 0] = 0, 0
    q[:, ::3, :, 0], k[:, key, :, 0] = hd**0.5, rise
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    o, lse = attend({}, q, k, v)
    scores = q[0, :, 0].double() @ k[0, :, 0].double().T / hd**0.5
    torch.testing.assert_close(o[0, :, 0].double(), scores.softmax(-1) @ v[0, :, 0].double(), atol=4e-3, rtol=8e-3)
    torch.testing.assert_close(lse[0, 0].double(), scores.logsumexp(-1), atol=1e-3, rtol=1e-6)


@pytest.mark.parametrize("gap", [6, 8, 10, 12])
def test_many_small_weights_survive_in_fp16(attend, gap):
    """The last key leads, and the others together outweigh it or come near. Headroom must not round them away."""
    keys = 4096
    q, k, v = rows([0], torch.float16), rows([0] * keys, torch.float16), rows([1] * keys, torch.float16)
    q[..., 0], k[:, -1, :, 0], v[:, -1] = 8, gap, 0
    o, _ = attend({}, q, k, v)
    expected = (keys - 1) / (keys - 1 + math.exp(gap))
    assert o.double().flatten().tolist() == pytest.approx([expected] * 64, abs=1e-3)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_scores_of_thousands_keep_the_accuracy_of_fp16_at_a_small_head_size(compiler, arch):
    """The gate's extreme scores are exact, and rounding them once they are scaled would cost more than fp16's error."""
    variant = default(arch, 16, "fp16", causal=True)
    verdict = check(compiler.fetch(variant).folder, variant.spec)
    assert (verdict.status, verdict.detail) == ("ok", None)
