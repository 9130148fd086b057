"""The backward kernels of each architecture, compiled for real and run in the emulator."""

import itertools
from dataclasses import replace

import pytest
import torch

from fmhatune.catalog.families import family_of
from fmhatune.check.gate import Gate
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations.backward.cases import hard_cases
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from support.backward_samples import BLACKWELL_FEW, BLACKWELL_OTHER_PATHS, FEW, OTHER_PATHS, more
from support.random_cases import random_case
from support.samples import name

on_both = pytest.mark.parametrize("arch", ["sm90", "sm100"])
SLOW = [pytest.param(each, marks=pytest.mark.slow) for each in OTHER_PATHS + BLACKWELL_OTHER_PATHS]


def assert_passes(compiler, variant, seeds):
    artifact = compiler.fetch(variant)
    assert artifact.error is None
    cases = [*hard_cases(variant.spec), *(random_case(variant.spec, seed, 200) for seed in seeds)]
    verdict = Gate(cases, torch.device("cpu")).judge(EmulatedKernel(artifact.folder))
    assert (verdict.status, verdict.detail) == ("ok", None)
    return artifact


@pytest.mark.dsl
@pytest.mark.parametrize("variant", FEW + BLACKWELL_FEW + SLOW, ids=lambda variant: f"{variant.arch}-{name(variant)}")
def test_each_path_passes_hard_and_random_cases_and_spills_nothing(compiler, variant):
    assert assert_passes(compiler, variant, range(2)).resources.spill_bytes == 0


@pytest.mark.dsl
@pytest.mark.slow
@on_both
def test_every_knob_value_passes_hard_and_random_cases(compiler, arch):
    for variant in more(arch):
        assert_passes(compiler, variant, range(4))


@on_both
def test_every_spec_has_a_legal_default(arch):
    family, sizes = family_of(arch, "backward"), (8, 64, 72, 128, 160, 192, 224, 256)
    for hd, hd_v, softcap, deterministic in itertools.product(sizes, sizes, (False, True), (False, True)):
        spec = Spec(hd, "bf16", True, softcap=softcap, hd_v=hd_v, backward=True, deterministic=deterministic)
        passes = family.plan(spec, family.default(spec)).passes
        assert sorted(name for each in passes for name in each.gradients) == ["dk", "dq", "dv"]


@on_both
def test_a_deterministic_kernel_never_adds_to_dq(arch):
    family, usual = family_of(arch, "backward"), Spec(64, "bf16", True, backward=True)
    with pytest.raises(Illegal, match="deterministic"):
        family.plan(replace(usual, deterministic=True), family.default(usual))
