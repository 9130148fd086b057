"""Scores that defeat the softmax's short cuts: huge ones, and ones that rise after a row's maximum has been guessed."""

import pytest
import torch

from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.records import Variant
from support.attention_cases import attention_by
from support.samples import default

pytestmark = pytest.mark.dsl


def attend(compiler, knobs, q, k, v):
    def kernel_for(spec):
        config = default("sm100", spec.hd, spec.dtype, spec.causal).config
        return EmulatedKernel(compiler.fetch(Variant("sm100", spec, {**config, **knobs})).folder)

    return attention_by(kernel_for)(q, k, v)


def rows(values, dtype, hd=64):
    return torch.tensor(values, dtype=dtype)[None, :, None, None].repeat(1, 1, 1, hd)


@pytest.mark.parametrize("size", [20_000, 50_000, -20_000])
@pytest.mark.parametrize("keys", [3, 384])
@pytest.mark.parametrize(
    ("dtype", "knobs"), [(torch.bfloat16, {}), (torch.float16, {}), (torch.bfloat16, {"rescale": "lazy"})]
)
def test_equal_huge_scores_weigh_the_same(compiler, dtype, knobs, keys, size):
    q, k, v = rows([abs(size)], dtype), rows([size] * keys, dtype), rows([1, 2, 3] * (keys // 3), dtype)
    o, lse = attend(compiler, knobs, q, k, v)
    assert torch.equal(o, torch.full_like(o, 2))
    assert lse.item() == pytest.approx(8 * q[0, 0, 0, 0].item() * k[0, 0, 0, 0].item(), rel=1e-5)


@pytest.mark.parametrize("rise", [5, 12, 25, 100, 3000])
@pytest.mark.parametrize("key", [0, 5, 127, 200, 300, 383])
@pytest.mark.parametrize(("hd", "dtype"), [(64, torch.float16), (128, torch.bfloat16), (256, torch.bfloat16)])
def test_one_key_may_tower_over_the_others_anywhere(compiler, hd, dtype, key, rise):
    chance = torch.Generator().manual_seed(key)
    q, k, v = (torch.randn(1, length, 1, hd, generator=chance) for length in (40, 384, 384))
    q[..., 0], k[..., 0] = 0, 0
    q[:, ::3, :, 0], k[:, key, :, 0] = hd**0.5, rise
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    o, lse = attend(compiler, {}, q, k, v)
    scores = q[0, :, 0].double() @ k[0, :, 0].double().T / hd**0.5
    torch.testing.assert_close(o[0, :, 0].double(), scores.softmax(-1) @ v[0, :, 0].double(), atol=4e-3, rtol=8e-3)
    torch.testing.assert_close(lse[0, 0].double(), scores.logsumexp(-1), atol=1e-3, rtol=1e-6)
