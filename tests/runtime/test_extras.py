"""Windows, soft caps, packed batches and odd head sizes: in the emulator for both architectures, and on a GPU."""

import pytest
import torch

from fmhatune.check.gate import Gate, PreparedCase
from fmhatune.host import machine
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune.operations.forward.arguments import Options
from fmhatune.operations.forward.cases import hard_cases
from fmhatune.operations.operation import Case
from fmhatune.records import Variant
from fmhatune_kernels.problem import Problem
from support.attention_cases import call_of
from support.random_cases import random_case
from support.samples import with_extras

KINDS = [str(variant.spec) for variant in with_extras("sm90")]
PLACES = [
    pytest.param("sm90", marks=pytest.mark.dsl),
    pytest.param("sm100", marks=pytest.mark.dsl),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(params=PLACES)
def build(request, provider):
    """Gives a kind's kernel, its spec and the device of its tensors."""
    on_gpu = request.param == "gpu"

    def build(kind):
        variant: Variant = with_extras(machine.gpu_arch() if on_gpu else request.param)[KINDS.index(kind)]
        artifact = provider.fetch(variant)
        assert artifact.error is None
        kernel = GpuKernel(artifact.folder) if on_gpu else EmulatedKernel(artifact.folder)
        return kernel, variant.spec, torch.device("cuda" if on_gpu else "cpu")

    return build


@pytest.mark.parametrize("kind", KINDS)
def test_hard_and_random_cases(build, kind):
    kernel, spec, device = build(kind)
    count, longest = (40, 3000) if device.type == "cuda" else (12, 500)
    cases = [*hard_cases(spec), *(random_case(spec, seed, longest) for seed in range(count))]
    verdict = Gate(cases, device).judge(kernel)
    assert (verdict.status, verdict.detail) == ("ok", None)


@pytest.mark.parametrize("hd", [16, 72])
def test_small_and_odd_head_sizes_at_2048(build, hd):
    kernel, _, device = build(f"hd {hd}, bf16, causal")
    assert (
        PreparedCase(Case("", Problem(hd, 2048, 2048, 1, 2, 2, causal=True, lse=True)), device).run(kernel).status
        == "ok"
    )


def packed(kernel, q, k, v, starts):
    starts = torch.tensor(starts, dtype=torch.int32, device=q.device)
    options = Options(True, packing=(len(starts) - 1, 99, 99))
    _, call = call_of(lambda _: kernel, options, q=q, k=k, v=v, starts_q=starts, starts_k=starts)
    call["o"].fill_(7)
    kernel(call)
    return call["o"][0]


def test_a_packed_sequence_is_untouched_by_its_neighbours(build):
    kernel, _, device = build("hd 64, bf16, causal, varlen")
    q, k, v = torch.randn(3, 1, 300, 2, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    clean = packed(kernel, q, k, v, [0, 90, 200, 290])
    for tensor in (q, k, v):
        tensor[:, :90] = tensor[:, 200:] = torch.nan
    # Rows of one warp choose their references together, so the roundings may differ.
    beside_nan = packed(kernel, q, k, v, [0, 90, 200, 290])[90:200]
    assert (beside_nan - clean[90:200]).norm() < 0.005 * clean[90:200].norm()
    assert (clean[290:] == 7).all()


def test_bad_starts_reach_nothing_outside_the_tensors(build):
    kernel, _, device = build("hd 64, bf16, causal, varlen")
    q, k, v = torch.randn(3, 1, 300, 2, 64, dtype=torch.bfloat16, device=device)
    for starts in ([-5, 2**31 - 1], [250, 20, 10**6, -(2**31)], [400, 500]):
        assert packed(kernel, q, k, v, starts).isfinite().all()


@pytest.mark.dsl
def test_a_window_skips_the_keys_outside_it(compiler):
    for arch in ("sm90", "sm100"):
        kernel, flops = EmulatedKernel(compiler.fetch(with_extras(arch)[3]).folder), []
        for keys in (600, 6000):
            PreparedCase(
                Case("", Problem(128, 256, keys, 1, 1, 1, causal=True, window=(200, 0), softcap=9)), "cpu"
            ).run(kernel)
            flops.append(kernel.outcomes[-1].counts.totals()["mma_flops"])
        assert flops[0] == flops[1] > 0
