"""From a program's calls to a workload, and to kernels that are compiled ahead."""

from pathlib import Path

import pytest
import torch

import fmhatune
from fmhatune.errors import UsageError
from fmhatune.runtime import sources
from fmhatune.workload.mix import mix_of
from fmhatune_kernels.problem import Problem
from support.gradients import leaves

Q, K = torch.ones(2, 40, 4, 16).bfloat16(), torch.ones(2, 70, 2, 16).bfloat16()
DENSE = Problem(16, seq=40, seq_k=70, batch=2, heads=4, kv_heads=2)


@pytest.mark.parametrize("name", ["shapes.csv", "shapes.json", "shapes.jsonl"])
def test_a_recording_is_a_workload_with_counts(plain_kernels, name):
    starts = torch.tensor([0, 30, 40], dtype=torch.int32)
    fmhatune.attention(Q, K, K)  # Calls that were planned before count too.
    with fmhatune.recording(name) as counts:
        for _ in range(3):
            fmhatune.attention(Q, K, K)
        fmhatune.attention(Q, K, K, causal=True, window=(9, 0), softcap=2.5, return_lse=True)
        fmhatune.attention_varlen(Q[0], Q[0], Q[0], starts, starts, 30, 30)
        for cached in range(20, 25):
            fmhatune.attention_with_kvcache(Q[:, :1], K, K, cache_seqlens=cached)
    fmhatune.attention(Q, K, K)
    assert (counts[DENSE], sorted(counts.values())) == (3, [1, 1, 3, 5])
    assert mix_of({}, workload=Path(name), note=pytest.fail) == counts


def test_a_recording_survives_an_error_and_an_empty_one_overwrites_nothing(plain_kernels, caplog):
    def program():
        fmhatune.attention(Q, K, K)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), fmhatune.recording("shapes.csv"):
        program()
    with fmhatune.recording("shapes.csv"):
        pass
    assert "shapes.csv is not written" in caplog.text
    assert mix_of({}, workload=Path("shapes.csv")) == {DENSE: 1}
    with pytest.raises(UsageError, match="a folder"), fmhatune.recording("."):
        pytest.fail("the program ran")


@pytest.mark.dsl
def test_a_backward_pass_is_recorded_and_compiled_ahead(emulated_card, tune):
    with fmhatune.recording("shapes.csv") as counts:
        fmhatune.attention(*leaves("cpu", 40), causal=True).sum().backward()
    assert [(problem.backward, count) for problem, count in counts.items()] == [(False, 1), (True, 1)]
    variants = tune("precompile --workload shapes.csv --arch sm90 --json").json["variants"]
    assert sorted("backward" in variant["spec"] for variant in variants) == [False, True]


def test_a_compile_is_announced_once_unless_it_was_done_ahead(script, caplog):
    def first_calls(*head_sizes):
        for memory in (sources._compiled, sources._say_that_first_calls_compile):
            memory.cache_clear()
        caplog.clear()
        for hd in head_sizes:
            sources.Shipped().library("sm90", "NVIDIA Stand-in", Problem.of(hd, 512))
        sources._compiled.cache_clear()  # It holds stand-ins.
        return [record.message for record in caplog.records]

    Path("shapes.csv").write_text("hd,seq\n64,512\n")
    assert fmhatune.precompile("shapes.csv") == 1
    assert first_calls(64) == []
    (message,) = first_calls(64, 128, 256)
    assert "`tune precompile`" in message
