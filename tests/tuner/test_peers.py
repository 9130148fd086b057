"""The peers on packed, paged and mixed problems. FlashAttention-4's recorded launches run in the emulator."""

import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fmhatune import emulator
from fmhatune.build.bundle import Bundle, write_bundle
from fmhatune.check.gate import PreparedCase
from fmhatune.emulator.launch import untouched_zeros
from fmhatune.errors import UsageError
from fmhatune.operations.operation import Case
from fmhatune.peers import fa4_build, kernels
from fmhatune.peers.recording import MAIN, Recording, write_recording
from fmhatune_kernels.problem import Problem

CPU = torch.device("cpu")
DECODE = Problem(64, seq=1, seq_k=300, batch=2, heads=4, kv_heads=1, causal=True)
MIXED = replace(DECODE, seq=40, batch=4, decodes=3, lse=True)


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    monkeypatch.setattr(kernels, "device_sm_count", lambda: 4)


def verdict_on(peer, problem):
    return PreparedCase(Case("the problem", problem, zeroed=True), CPU).run(peer)


class EmulatedFa4(kernels.Fa4Peer):
    def __call__(self, call):
        self.steps = fa4_build.launches(self._folder, call, untouched_zeros)  # These are aligned, as on a GPU.
        for step in self.steps:
            for launch in step.capture():
                emulator.run(launch)


@pytest.mark.slow
@pytest.mark.dsl
@pytest.mark.parametrize(
    ("arch", "problem", "splits"),
    [
        ("sm100", replace(DECODE, seq_k=2100, page_size=16, lse=True), True),
        ("sm100", replace(MIXED, seq_k=100, page_size=128), False),
        ("sm100", replace(MIXED, seq_k=2100), True),
        ("sm90", replace(MIXED, sinks=True, window=(100, 0)), False),
        ("sm90", replace(MIXED, page_size=16), False),
        ("sm90", replace(MIXED, hd=128, page_size=128), False),
    ],
    ids=str,
)
def test_flash_attn_4_passes_the_gate(compiler, arch, problem, splits):
    if (folder := compiler.fetch_fa4(arch, problem)) is None:
        pytest.skip("needs flash-attn-4")
    peer = EmulatedFa4(folder, problem.spec)
    verdict = verdict_on(peer, problem)
    assert (verdict.status, verdict.detail, len(peer.steps) > 1) == ("ok", None, splits)
    provider = SimpleNamespace(fetch_fa4=lambda *_: None, dsl_version="4.9.0", family_name=None)
    write_bundle(Path("bundle"), provider, [], {(arch, problem): folder})
    carried = Bundle(Path("bundle")).fetch_fa4(arch, problem)
    assert all((carried / step.library.name).read_bytes() == step.library.read_bytes() for step in peer.steps)


def test_a_recording_gives_each_launch_its_views_and_fresh_scratch(tmp_path):
    transposed = {"of": "partial", "shape": [3, 2], "strides": [1, 3], "offset": 0}
    steps = [
        {"kernel": MAIN, "arguments": ["q", "partial", "scale", [None, 7]]},
        {"kernel": "combine", "arguments": [transposed]},
    ]
    write_recording(tmp_path, {"partial": {"shape": [2, 3], "dtype": "int32", "zeroed": True}}, steps)
    values = {"q": torch.ones(1), "scale": 0.5}
    main, combine = Recording(tmp_path).launches(values)
    assert (main.library.name, combine.library.name, combine.code.name) == ("kernel.so", "combine.so", "combine")
    assert main.arguments[2:] == [0.5, (None, 7)]
    main.arguments[1][0, 2] = 9
    assert combine.arguments[0].tolist() == [[0, 0], [0, 0], [9, 0]]
    assert not Recording(tmp_path).launches(values)[0].arguments[1].any()


def test_flash_attn_4_splits_only_where_keys_outnumber_queries():
    splits = [fa4_build.spec_for("sm100", problem, None).num_splits for problem in (DECODE, MIXED, Problem.of(64, 512))]
    assert splits == [0, 0, 1]
    with pytest.raises(UsageError, match="fp8 queries"):
        fa4_build.spec_for("sm100", replace(DECODE, kv_dtype="fp8"), None)


def test_one_query_needs_no_mask():
    assert verdict_on(kernels.peer_for("flash", None, DECODE), DECODE).status == "ok"


def plain_varlen_attn(q, k, v, starts_q, starts_k, max_q, max_k, *, scale, window_size, enable_gqa, **cache):
    """What torch documents of `varlen_attn`, which has no kernel for a CPU."""
    assert (window_size, enable_gqa) == ((-1, 0), True)
    outputs = []
    for n, (start, end) in enumerate(itertools.pairwise(starts_q.tolist())):
        if cache:
            length = int(cache["seqused_k"][n])
            pages = cache["block_table"][n, : -(-length // k.shape[1])]
            keys, values = (pool[pages].flatten(0, 1)[:length] for pool in (k, v))
        else:
            keys, values = (rows[starts_k[n] : starts_k[n + 1]] for rows in (k, v))
        assert end - start <= max_q
        assert len(keys) <= max_k
        seen = torch.ones(end - start, len(keys), dtype=torch.bool).tril(len(keys) - (end - start))
        by_head = (rows.float().transpose(0, 1) for rows in (q[start:end], keys, values))
        o = torch.nn.functional.scaled_dot_product_attention(*by_head, seen, scale=scale, enable_gqa=True)
        outputs.append(o.transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


@pytest.mark.parametrize("problem", [MIXED, replace(MIXED, page_size=16), replace(DECODE, seq=3, page_size=8)], ids=str)
def test_packed_and_paged_problems_reach_varlen_attn(monkeypatch, problem):
    monkeypatch.setattr(kernels, "varlen_attn", plain_varlen_attn)
    monkeypatch.setattr(kernels, "_VARLEN_OPTIONS", ("enable_gqa", "block_table"))
    assert verdict_on(kernels.peer_for("flash", None, problem), problem).status == "ok"


@pytest.mark.parametrize(
    ("name", "problem", "reason"),
    [
        ("cudnn", MIXED, "SDPA takes no varlen"),
        ("cudnn", replace(DECODE, seq=8), "no causal mask for unequal lengths"),
        ("flash", replace(DECODE, kv_dtype="fp8"), "SDPA takes no kv_dtype"),
        ("flash", replace(MIXED, sinks=True), "varlen_attn takes no sinks"),
    ],
)
def test_a_peer_says_why_it_cannot_take_a_problem(name, problem, reason):
    with pytest.raises(NotImplementedError, match=reason):
        verdict_on(kernels.peer_for(name, None, problem), problem)
