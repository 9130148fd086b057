"""The backward kernels on a card."""

from dataclasses import replace

import pytest
import torch

from fmhatune.check.gate import Gate
from fmhatune.host import machine
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune.operations.backward.cases import hard_cases
from fmhatune.operations.forward.cases import problem_for
from fmhatune.operations.operation import Case
from support.backward_samples import more, paths
from support.random_cases import random_case
from support.samples import name

pytestmark = pytest.mark.gpu


def variants():
    if not (arch := machine.gpu_arch()):
        return []
    return [*paths(arch), *(pytest.param(each, marks=pytest.mark.slow) for each in more(arch))]


@pytest.mark.parametrize("variant", variants(), ids=name)
def test_hard_and_random_cases(provider, variant):
    spec, artifact = variant.spec, provider.fetch(variant)
    assert artifact.error is None
    many_tiles = replace(problem_for(spec, 1501, 2303, (700, 90), 20.0), batch=2, heads=8, kv_heads=4)
    cases = [Case("many tiles", many_tiles), *hard_cases(spec), *(random_case(spec, seed, 900) for seed in range(4))]
    verdict = Gate(cases, torch.device("cuda")).judge(GpuKernel(artifact.folder))
    assert (verdict.status, verdict.detail) == ("ok", None)
