"""Consumers that see only some of a work tile's KV tiles, on the shapes where they part and join again."""

import pytest
import torch

from fmhatune.check.gate import Gate
from fmhatune.host import machine
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune.operations.operation import Case
from fmhatune.records import Variant
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.sm90 import FAMILY
from support.random_cases import random_case
from support.samples import name

pytestmark = pytest.mark.dsl
ON_HOPPER = [pytest.mark.gpu, pytest.mark.skipif(machine.gpu_arch() != "sm90", reason="needs an SM90 GPU")]


def variant_of(spec, **knobs):
    return Variant("sm90", spec, {**FAMILY.default(spec), **knobs})


VARIANTS = [
    variant_of(Spec(40, "fp16", False, window=True), tile_n=32, kv_stages=3, ctas=2),
    variant_of(Spec(64, "bf16", True), tile_n=48, kv_stages=2, ctas=2, o_path="rmem", thread_layout="3wg"),
    variant_of(Spec(72, "bf16", True, window=True, varlen=True), tile_n=32),
    # The second consumer has its O ready first, except in the work tiles whose window reaches the first key.
    variant_of(Spec(256, "bf16", True, window=True), tile_n=64, ctas=2, o_path="staged"),
    variant_of(Spec(200, "fp16", False, window=True, hd_v=72), tile_n=32, kv_stages=4, o_path="staged"),
    variant_of(Spec(80, "bf16", False), ctas=2),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_HOPPER)])
@pytest.mark.parametrize("variant", VARIANTS, ids=name)
def test_random_shapes_pass_the_gate(compiler, variant, device):
    kernel = (EmulatedKernel if device == "cpu" else GpuKernel)(compiler.fetch(variant).folder)
    seeds, longest = (8, 900) if device == "cpu" else (60, 3000)
    verdict = Gate([random_case(variant.spec, seed, longest) for seed in range(seeds)], torch.device(device)).judge(
        kernel
    )
    assert (verdict.status, verdict.detail) == ("ok", None)


@pytest.mark.parametrize(("tiles", "sms"), [(1, 4), (2, 4), (4, 4), (6, 8), (3, 4), (5, 2)])
def test_rotating_the_work_tiles_leaves_none_out(compiler, tiles, sms):
    variant = VARIANTS[-1]
    plan = FAMILY.plan(variant.spec, variant.config)
    assert plan.rotates_tiles
    problem = Problem.of(80, (tiles - 1) * plan.cluster_tile_m + 30, 70, batch=1, heads=5)
    kernel = EmulatedKernel(compiler.fetch(variant).folder)
    verdict = Gate([Case("rotated", problem, sms)], torch.device("cpu")).judge(kernel)
    assert (verdict.status, verdict.detail) == ("ok", None)
