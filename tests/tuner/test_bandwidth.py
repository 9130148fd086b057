"""Memory-bound results are given in GB/s, beside the card's measured read bandwidth. The card is a stand-in."""

import json
from pathlib import Path

import pytest
import torch

import fmhatune
from fmhatune.measure.bandwidth import streaming_reads
from fmhatune_kernels.problem import Problem

DECODE = "--hd 64 --seq 1 --seq-k 8k --batch 6"
BYTES = Problem.of(64, 1, 8192, batch=6).tensor_bytes

pytestmark = pytest.mark.usefixtures("script")


def test_gb_per_s_reaches_every_reader(tune):
    found = tune(f"fmha {DECODE} --trials 2 --json").json
    best, rate = found["best"], pytest.approx(BYTES / found["best"]["time_us"] / 1e3)
    assert (best["gb_per_s"], best["memory_bound"], best["read_gb_per_s"]) == (rate, True, 3000)
    assert best["share_of_bandwidth"] == best["gb_per_s"] / 3000
    assert [peer["gb_per_s"] for peer in found["peers"]] == [pytest.approx(BYTES / 110e3), None]
    assert tune(f"best {DECODE} --json").json["share_of_bandwidth"] == best["share_of_bandwidth"]
    assert fmhatune.results()["gb_per_s"].max() == rate
    assert tune("export --out table.json").status == 0
    export = json.loads(Path("table.json").read_text())
    assert export["results"][0]["gb_per_s"] == export["tables"][0]["shapes"][0]["gb_per_s"] == rate
    assert "of the card's measured 3000 GB/s" in tune(f"fmha {DECODE} --trials 2").out


def test_bench_holds_each_problem_to_its_own_ceiling(tune):
    done = tune("bench --hd 64 --seq 1,4k --seq-k 4k --batch 4")
    compute_bound, memory_bound = done.out.split("GB/s on")
    assert ("seq=4096" in compute_bound, "of matrix rate" in compute_bound) == (True, True)
    assert ("seq=1 " in memory_bound, "A large read runs at 3000" in memory_bound) == (True, True)
    assert "flash unavailable: no kernel for this" in done.err


def test_each_streaming_read_depends_on_every_element():
    matrix = torch.ones(4, 8, requires_grad=True)
    for read in streaming_reads(matrix):
        assert torch.autograd.grad(read().sum(), matrix)[0].all()
