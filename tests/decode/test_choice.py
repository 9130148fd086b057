"""Which family and config a shape gets: with no tuning, in a search, and from a table that holds several regimes."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fmhatune
from fmhatune.build.provider import open_provider
from fmhatune.catalog.families import families_of
from fmhatune.catalog.untuned import suggestion
from fmhatune.deploy.table import read_table
from fmhatune.operations.cached.shapes import size_class
from fmhatune.operations.forward.arguments import Options, problem_of
from fmhatune.operations.forward.reference import reference
from fmhatune.operations.forward.tolerance import compare
from fmhatune.runtime.sources import Shipped
from fmhatune_kernels.family import generator_of
from fmhatune_kernels.problem import Problem

DECODE = Problem.of(64, 1, 4096, batch=8, heads=8, kv_heads=2, causal=True)
PREFILL = replace(DECODE, seq=4096)


def is_decode(config):
    return generator_of(config) == "decode"


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm103"])
def test_few_queries_get_the_smallest_tile_that_holds_their_rows(arch):
    tiles = {seq: suggestion(families_of(arch), replace(DECODE, seq=seq)) for seq in (1, 2, 3, 8)}
    assert all(map(is_decode, tiles.values()))
    assert {seq: config["tile_m"] for seq, config in tiles.items()} == {1: 8, 2: 8, 3: 16, 8: 32}
    assert not is_decode(suggestion(families_of(arch), PREFILL))
    assert not is_decode(suggestion(families_of(arch), replace(DECODE, seq=4, seq_k=4)))


def test_a_shipped_prefill_is_not_taken_for_a_decode():
    assert is_decode(Shipped().config("sm90", None, DECODE))
    assert not is_decode(Shipped().config("sm90", None, PREFILL))


def test_a_table_of_paged_prompts_does_not_take_dense_ones_from_the_forward_generator():
    prompt, card = replace(PREFILL, hd=128), "NVIDIA H100 80GB HBM3"
    assert generator_of(Shipped().config("sm90", card, replace(prompt, page_size=16))) == "prefill"
    assert generator_of(Shipped().config("sm90", card, prompt)) == "forward"


@pytest.mark.dsl
def test_the_generators_compete_only_on_few_queries():
    with closing(open_provider()) as provider:
        spaces = provider.spaces("sm90", DECODE.spec, {}, None)
        first, *rivals = provider.suited("sm90", replace(DECODE, seq=8), spaces)
        assert (first.generator, first.default["tile_m"]) == ("decode", 32)
        assert "forward" in [space.generator for space in rivals]
        assert "decode" not in [space.generator for space in provider.suited("sm90", PREFILL, spaces)]
        pinned = provider.spaces("sm90", DECODE.spec, {"generator": ["decode"]}, None)
        assert provider.suited("sm90", PREFILL, pinned) == pinned


def test_a_table_keeps_the_regimes_apart(script, tune):
    script({})
    assert tune("fmha --hd 64 --seq 4k --batch 8 --heads 8 --kv-heads 2 --causal --trials 2").status == 0
    assert tune("export --out prefill.json").status == 0
    decode = "fmha --hd 64 --seq 1 --seq-k 4k --batch 8 --heads 8 --kv-heads 2 --causal --trials 2"
    assert tune(decode, "--set", "generator=decode").status == 0
    assert tune("export --out both.json").status == 0
    prefill, both = read_table(Path("prefill.json")), read_table(Path("both.json"))
    assert len(json.loads(Path("both.json").read_text())["tables"]) == 1
    assert prefill.choose(DECODE, alike_only=True) is None
    for far in (replace(DECODE, seq_k=2**20, batch=512), replace(DECODE, causal=False), replace(DECODE, page_size=16)):
        assert is_decode(both.choose(far, alike_only=True).config)
    assert both.choose(replace(PREFILL, seq=2**19, seq_k=2**19)).config == prefill.choose(PREFILL).config
    assert both.choose(replace(PREFILL, causal=False)) is None
    assert prefill.choose(replace(PREFILL, page_size=16)) is None  # Its kernel takes no page table.


@pytest.fixture
def decode_export(tune):
    """The path of an export with one decode kernel, which was tuned with no cache."""
    problem = "--arch sm90 --hd 64 --seq 1 --seq-k 256 --batch 2 --heads 8 --kv-heads 2 --causal"
    assert tune(f"fmha {problem} --trials 1 --set generator=decode").status == 0
    assert tune("export --with-kernels --out table.json").status == 0
    return "table.json"


@pytest.mark.dsl
@pytest.mark.slow
def test_a_table_that_was_tuned_with_no_cache_serves_one(decode_export):
    q, (k, v) = torch.randn(2, 1, 8, 64).bfloat16(), torch.randn(2, 2, 50, 2, 64).bfloat16()
    with fmhatune.emulating("sm90"):
        table = fmhatune.load(decode_export)
        o = table.with_kvcache(q, k, v, cache_seqlens=31, causal=True)
        with pytest.raises(ValueError, match="no kernel for"):
            table.with_kvcache(q, k, v, softcap=30)
    assert compare({"o": o}, reference(q, k[:, :31], v[:, :31], True, 64**-0.5)).status == "ok"


@pytest.mark.dsl
@pytest.mark.slow
def test_a_table_of_decodes_serves_a_prompt_and_warns_once(decode_export):
    q, (k, v) = torch.randn(1, 70, 8, 64).bfloat16(), torch.randn(2, 1, 70, 2, 64).bfloat16()
    with fmhatune.emulating("sm90"), pytest.warns(UserWarning, match="has no tuned shape like") as caught:
        table = fmhatune.load(decode_export)
        o, again = (table(q, k, v, causal=True) for _ in range(2))
    assert len(caught) == 1
    assert torch.equal(o, again)
    assert compare({"o": o}, reference(q, k, v, True, 64**-0.5)).status == "ok"


def test_a_mixed_batch_is_told_from_its_sizes():
    q, k = (torch.empty(1, rows, 2, 64, dtype=torch.bfloat16, device="meta") for rows in (62 + 2 * 2048, 200_000))
    assert problem_of({"q": q, "k": k, "v": k}, Options(packing=(64, 2048, 8192))).decodes == 62
    assert problem_of({"q": q, "k": q, "v": q}, Options(packing=(64, 2048, 2048))).decodes is None
    cached = {"q": q, "k": k, "starts_q": torch.empty(65)}
    assert size_class(cached, 2048) == (64, 2048, 2**18, 62)
    assert size_class(cached, None).decodes == 63
    assert size_class({**cached, "q": q[:, :64]}, None) == (64, 1, 2**18, None)
