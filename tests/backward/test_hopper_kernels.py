"""The Hopper backward kernels, compiled for real and run in the emulator."""

import itertools

import pytest
import torch

from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import SUITES
from fmhatune.check.gate import Gate
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations.backward.cases import hard_cases
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Problem, Spec
from support.backward_samples import FEW, OTHER_PATHS, more
from support.random_cases import random_case
from support.samples import name

FAMILY = family_of("sm90", "backward")


def assert_passes(compiler, variant, seeds):
    artifact = compiler.fetch(variant)
    assert artifact.error is None
    cases = [*hard_cases(variant.spec), *(random_case(variant.spec, seed, 200) for seed in seeds)]
    verdict = Gate(cases, torch.device("cpu")).judge(EmulatedKernel(artifact.folder))
    assert (verdict.status, verdict.detail) == ("ok", None)
    return artifact


@pytest.mark.dsl
@pytest.mark.parametrize(
    "variant", [*FEW, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_PATHS)], ids=name
)
def test_each_path_passes_hard_and_random_cases_and_spills_nothing(compiler, variant):
    assert assert_passes(compiler, variant, range(2)).resources.spill_bytes == 0


@pytest.mark.dsl
@pytest.mark.slow
def test_every_knob_value_passes_hard_and_random_cases(compiler):
    for variant in more():
        assert_passes(compiler, variant, range(4))


def test_every_spec_has_a_legal_default():
    sizes = (8, 64, 72, 128, 160, 192, 224, 256)
    for hd, hd_v, softcap, deterministic in itertools.product(sizes, sizes, (False, True), (False, True)):
        spec = Spec(hd, "bf16", True, softcap=softcap, hd_v=hd_v, backward=True, deterministic=deterministic)
        passes = FAMILY.plan(spec, FAMILY.default(spec)).passes
        assert sorted(name for each in passes for name in each.gradients) == ["dk", "dq", "dv"]


def test_a_deterministic_kernel_never_adds_to_dq():
    spec = Spec(64, "bf16", True, backward=True, deterministic=True)
    with pytest.raises(Illegal, match="deterministic"):
        FAMILY.plan(spec, FEW[0].config)


def test_ping_pong_needs_two_stages_of_do():
    spec, grid = Spec(128, "bf16", True, backward=True), {"schedule": "grid"}
    through_smem = {"tile_m": 80, "dq_transposed": True, "p_path": "smem", "thread_layout": "2wg", "dq_path": "tma"}
    config = {**FAMILY.default(spec), **grid, **through_smem}
    assert FAMILY.plan(spec, config).passes[-1].stages.streamed_value == 1
    with pytest.raises(Illegal, match="the dO of two steps"):
        FAMILY.plan(spec, {**config, "thread_layout": "2wg_pingpong"})


def test_dq_gets_a_pass_of_its_own_where_wide_heads_see_few_keys():
    def dq_path(hd, seq, **features):
        return FAMILY.suggest(Problem.of(hd, seq, causal=True, backward=True, **features))["dq_path"]

    assert dq_path(128, 1024) == dq_path(128, 8192, window=(128, 0)) == "pass"
    assert "pass" not in (dq_path(128, 4096), dq_path(64, 1024))


def test_heads_get_work_tiles_of_their_own_only_where_sms_would_idle():
    assert {FAMILY.suggest(problem)["heads"] for problem in SUITES["training"]} == {"group"}
    assert FAMILY.suggest(Problem.of(128, 8192, batch=1, heads=8, kv_heads=1, backward=True))["heads"] == "one"
