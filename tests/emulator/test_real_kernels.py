"""Kernels that others wrote, and the capture of launches from real host code."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from emulator.handmade import tensor_map
from fmhatune import emulator
from fmhatune.peers import fa4_build
from fmhatune_kernels.problem import Problem
from support.samples import default

pytestmark = pytest.mark.dsl
NAMES = ("q", "k", "v", "o", "lse")


def inputs(seq, heads, hd):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, seq, heads, hd, generator=generator).bfloat16() for _ in range(3))
    return q, k, v, torch.full_like(q, torch.nan)


def error(o, q, k, v, causal=False):
    by_head = (tensor.float().transpose(1, 2) for tensor in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)
    return (o.float() - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("arch", "hd", "causal", "ctas"),
    [("sm90", 64, False, 1), ("sm100", 64, True, 1), pytest.param("sm100", 128, False, 2, marks=pytest.mark.slow)],
)
def test_flash_attn_4_comes_out_right(compiler, arch, hd, causal, ctas):
    folder = compiler.fetch_fa4(arch, Problem(hd=hd, seq=1024, seq_k=1024, batch=1, heads=1, kv_heads=1, causal=causal))
    if folder is None:
        pytest.skip("needs flash-attn-4")
    for seed in range(3):
        q, k, v, o = inputs(555, 2, hd)
        arguments = fa4_build.arguments(folder, {"q": q, "k": k, "v": v, "o": o, "scale": hd**-0.5})
        launch = emulator.capture(folder, arguments, NAMES[:4])
        assert launch.cluster == (ctas, 1, 1)
        assert emulator.run(launch, seed).findings == []
        assert error(o, q, k, v, causal) < 0.005


@pytest.fixture(scope="module")
def capture(compiler):
    folder = compiler.fetch(default("sm90", 64)).folder

    def call(q, k, v, o, names=NAMES):
        return emulator.capture(folder, [q, k, v, o, torch.zeros(len(q), q.shape[2], q.shape[1]), 0.125, 1, 2], names)

    return call


def test_the_dsl_packs_tensor_maps_as_they_are_read(capture):
    q, k, v, o = inputs(200, 3, 64)
    k = k.as_strided(k.shape, (5 << 35, 3 * 64, 64, 1))
    [packed] = [param for param in capture(q, k, v, o).params if param[:8] == struct.pack("Q", k.data_ptr())]
    expected = tensor_map(k.as_strided((1, 3, 200, 64), (0, 64, 3 * 64, 1)), (1, 1, packed[56] + 1, 64), 128)
    assert packed[8:10] == expected[8:10]  # Rank, type and swizzle.
    assert packed[12:24] == expected[12:24] and packed[28:32] == struct.pack("I", 5 << 8)  # Strides; their high bits.
    assert packed[32:48] == expected[32:48] and packed[52:59] == expected[52:59]  # Sizes; the box.


def test_views_far_apart_in_one_storage_survive_a_folder(capture, tmp_path):
    storage = torch.empty((1 << 31) + 130 * 256, dtype=torch.bfloat16)
    q, k, v, o = storage.as_strided((2, 130, 4, 64), (1 << 31, 256, 64, 1)).split(1, dim=2)
    for view, values in zip((q, k, v, o), inputs(260, 1, 64), strict=True):
        view.copy_(values.view(view.shape))
    launch = capture(q, k, v, o)
    emulator.save_launch(launch, tmp_path)
    loaded = emulator.load_launch(tmp_path)
    assert emulator.run(launch).findings == emulator.run(loaded, seed=1).findings == []
    assert error(o, q, k, v) < 0.005
    assert torch.equal(loaded.tensor("o"), o)


def test_the_host_code_refuses_wrong_arguments(capture, tmp_path):
    q, k, v, o = inputs(8, 1, 64)
    with pytest.raises(ValueError, match=r"refuses its arguments: .*(dtype|Tensor)"):
        capture(q.half(), k, v, o)
    with pytest.raises(ValueError, match=r"refuses its arguments: .*shape"):
        capture(q, k[:, :4], v, o)
    with pytest.raises(ValueError, match="5 tensors need"):
        capture(q, k, v, o, names="q")
    with pytest.raises(ValueError, match="cannot read"):
        emulator.capture(tmp_path, [], [])


def test_host_code_may_launch_several_kernels_on_8_bit_tensors(tmp_path):
    settings = os.environ | {"CUTE_DSL_ARCH": "sm_100a", "CUTE_DSL_KEEP": "ptx"}
    program = Path(__file__).with_name("several_kernels.py")
    subprocess.run([sys.executable, program], cwd=tmp_path, env=settings, check=True)
    source = torch.linspace(-4, 4, 32).to(torch.float8_e4m3fn)
    tensors = {"x": torch.zeros(32), "total": torch.zeros(32), "source": source, "copy": torch.zeros(32).byte()}
    launches = emulator.capture_all(tmp_path, list(tensors.values()), list(tensors))
    assert [(launch.block[0], len(launch.params)) for launch in launches] == [(32, 2), (32, 4), (16, 4)]
    assert [launch.programmatic for launch in launches] == [False, False, True]
    for launch in launches:
        assert launch.ptx.count("\n") == (tmp_path / "kernel.ptx").read_text().count("\n")
        emulator.save_launch(launch, tmp_path / "last")
        assert emulator.run(launch).findings == []
    assert tensors["total"].tolist() == [6] * 16 + [3] * 16
    assert torch.equal(tensors["copy"], source.view(torch.uint8))

    last = emulator.load_launch(tmp_path / "last")
    assert last.programmatic
    assert emulator.run(last).findings == []
    assert torch.equal(last.tensor("total"), tensors["total"])
    assert torch.equal(last.tensor("source").float(), source.float())
    with pytest.raises(ValueError, match="made 3 launches, not one"):
        emulator.capture(tmp_path, list(tensors.values()), list(tensors))
