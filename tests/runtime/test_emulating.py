"""`fmhatune.emulating`, as a user's test suite would use it."""

import shutil
from pathlib import Path

import pytest
import torch

import fmhatune
from fmhatune.launch import on_emulator
from fmhatune.operations.forward.reference import reference

pytestmark = pytest.mark.dsl
DEPLOYED = Path(__file__).parents[1] / "released" / "fd24972" / "deploy" / "table.json"
Q, K, V = torch.randn(3, 1, 70, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def ran(monkeypatch):
    """The PTX of each launch."""
    texts, run = [], on_emulator.emulator.run
    monkeypatch.setattr(on_emulator.emulator, "run", lambda launch, **kw: texts.append(launch.ptx) or run(launch, **kw))
    return texts


def test_blocks_nest_and_each_runs_its_own_architecture(ran):
    expected = reference(Q, K, V, True, 0.125).o
    with fmhatune.emulating("sm90"):
        outputs = [fmhatune.attention(Q, K, V, causal=True)]
        with fmhatune.emulating("sm100"):
            outputs.append(fmhatune.attention(Q, K, V, causal=True))
        outputs.append(fmhatune.attention(Q, K, V, causal=True))
    assert ["tcgen05" in ptx for ptx in ran] == [False, True, False]
    assert all((o - expected).norm() < 0.004 * expected.norm() for o in outputs)
    with pytest.raises(ValueError, match="takes CUDA tensors"):
        fmhatune.attention(Q, K, V, causal=True)


def test_a_finding_raises(monkeypatch):
    run = on_emulator.emulator.run
    monkeypatch.setattr(on_emulator.emulator, "run", lambda launch, **kw: run(launch, step_limit=10, **kw))
    with fmhatune.emulating("sm90"), pytest.raises(RuntimeError, match="the emulator found a fault: step_limit"):
        fmhatune.attention(Q, K, V, causal=True)


def test_a_deployed_table_is_refused_where_a_gpu_would_refuse_it():
    shutil.copytree(DEPLOYED.parent, "deploy")
    with fmhatune.emulating("sm90"):
        attend = fmhatune.load("deploy/table.json")
        assert torch.equal(attend(Q, K, V, causal=True), fmhatune.emulate(Q, K, V, "sm90", True, config=DEPLOYED))
        with pytest.raises(ValueError, match="has no kernel for hd 64, bf16, not causal"):
            attend(Q, K, V)
    with fmhatune.emulating("sm100"), pytest.raises(ValueError, match="is for arch sm90"):
        fmhatune.load("deploy/table.json")


def test_an_unknown_architecture_is_refused():
    with pytest.raises(ValueError, match="sm80"), fmhatune.emulating("sm80"):
        pytest.fail("the block ran")
