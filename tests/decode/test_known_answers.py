"""Faults that other decode kernels have had. Unless stated K is 0, so that the visible keys weigh the same."""

import math

import pytest
import torch

import fmhatune
from fmhatune import attention_with_kvcache

HD = 64
PREFILL = {"generator": "prefill"}
PREFILL_SPLITS = [pytest.param({**PREFILL, "splits": splits}, marks=pytest.mark.slow) for splits in (1, 2, 8)]
# A feature costs each generator another compile.
with_a_feature = pytest.mark.parametrize("config", [None, pytest.param(PREFILL, marks=pytest.mark.slow)], ids=str)
each_generator = pytest.mark.parametrize("config", [None, PREFILL], ids=str)
each_split = pytest.mark.parametrize("config", [None, PREFILL, *PREFILL_SPLITS], ids=str)


def rows(values, device, heads=1):
    """A row for each value, with that value in every channel."""
    return (
        torch.tensor(values, dtype=torch.bfloat16, device=device)[..., None, None]
        .repeat_interleave(heads, -2)
        .repeat_interleave(HD, -1)
    )


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_close(lse, expected):
    torch.testing.assert_close(lse, torch.tensor(expected, device=lse.device).expand_as(lse), atol=2e-4, rtol=0)


@each_split
def test_a_sequence_with_no_keys(place, config):
    v = rows([[1, 3], [math.nan] * 2, [5, math.nan]], place.device)
    lengths, starts = ints([2, 0, 1], place.device), ints([0, 1, 3, 4], place.device)
    q = rows([0] * 4, place.device)
    o, lse = attention_with_kvcache(
        q, v * 0, v, cache_seqlens=lengths, cu_seqlens_q=starts, causal=True, return_lse=True, config=config
    )
    assert torch.equal(o, rows([2, 0, 0, 5], place.device))
    assert_close(lse, [math.log(2), -math.inf, -math.inf, 0])


@each_split
@pytest.mark.parametrize("keys", [384, 1536])
def test_splits_are_combined_by_their_weights(place, config, keys):
    c = torch.arange(6.0, device=place.device).view(3, 1, 2, 1) * 4
    last_third = torch.arange(keys, device=place.device) >= keys * 2 // 3
    v = (c + 3 * last_third[:, None, None]).repeat(1, 1, 1, HD).bfloat16()
    q = rows([[0]] * 3, place.device, 2)
    o, lse = attention_with_kvcache(q, v * 0, v, causal=True, return_lse=True, config=config)
    assert torch.equal(o.float(), (c + 1).expand_as(o))
    assert_close(lse, math.log(keys))


@each_generator
def test_appending_across_a_page(place, config):
    k, v = torch.full((2, 5, 16, 1, HD), math.nan, dtype=torch.bfloat16, device=place.device)
    k[3, :15] = v[3, :15] = 0
    expected, new = v.clone(), rows([[16, 18]], place.device)
    expected[3, 15], expected[0, 0] = 16, 18
    cache = {"cache_seqlens": ints([15], place.device), "page_table": ints([[3, 0]], place.device), "causal": True}
    o = attention_with_kvcache(new * 0, k, v, new * 0, new, config=config, **cache)
    assert torch.equal(o, rows([[1, 2]], place.device))
    assert torch.equal(v.view(torch.int16), expected.view(torch.int16))
    assert torch.equal(k.isnan(), expected.isnan())
    assert cache["cache_seqlens"].tolist() == [15]

    expected[0, 15] = 16  # The second new key lies past the table's end.
    attention_with_kvcache(new * 0, k, v, new * 0, new, config=config, **{**cache, "cache_seqlens": 31})
    assert torch.equal(v.view(torch.int16), expected.view(torch.int16))


@each_generator
@pytest.mark.parametrize("keys", [3, 900])
def test_huge_scores_cancel(place, config, keys):
    v = rows([sorted([1, 2, 3] * (keys // 3))], place.device)
    for size in (20_000, 50_000):
        q, k = rows([[size]], place.device), rows([[size] * keys], place.device)
        o = attention_with_kvcache(q, k, v, causal=True, config=config)
        assert torch.equal(o, rows([[2]], place.device))


@each_generator
def test_a_pool_past_32_bits_with_k_and_v_as_views_of_it(place, config):
    pool = torch.empty(2**20 + 8, 2, 16, 1, HD, dtype=torch.bfloat16, device=place.device)
    k, v = pool.unbind(1)
    pages = [2**20 + 7, 2**19 + 1]
    k[pages], v[pages] = 0, rows([[1] * 16, [5] * 16], place.device)
    new, cache = rows([[5]], place.device), {"page_table": ints([pages], place.device), "causal": True}
    v[pages[1], 15] = math.nan
    o = attention_with_kvcache(new * 0, k, v, new * 0, new, cache_seqlens=31, config=config, **cache)
    assert torch.equal(o, rows([[3]], place.device))


@with_a_feature
def test_several_queries_under_a_window(device, config):
    v = rows([list(range(8))], device)
    o = attention_with_kvcache(rows([[0] * 3], device, 4), v * 0, v, window=(2, 0), config=config)
    assert torch.equal(o, rows([[4, 5, 6]], device, 4))


@with_a_feature
@pytest.mark.parametrize("page_size", [1, 7, 16])
def test_the_pages_before_a_window_may_be_freed(device, config, page_size):
    v = rows([list(range(112))], device).view(-1, page_size, 1, HD)
    table = torch.arange(len(v), dtype=torch.int32, device=device)[None]
    v[: 107 // page_size] = math.nan
    o = attention_with_kvcache(rows([[0] * 3], device, 4), v * 0, v, page_table=table, window=(2, 0), config=config)
    assert torch.equal(o, rows([[108, 109, 110]], device, 4))


@with_a_feature
def test_heads_of_192_and_128_with_a_sink_that_counts_once(device, config):
    """The sink weighs as much as all the keys but one, which lie in several splits."""
    q, k = torch.zeros(1, 1, 1, 192, device=device), torch.zeros(1, 1001, 1, 192, device=device)
    v = torch.zeros(1, 1001, 1, 128, device=device)
    q[..., 191] = k[:, 1, :, 191] = 4
    v[:, 1] = 1
    attend = [each.bfloat16() for each in (q, k, v)]
    no_sink, sink = torch.tensor([[-math.inf], [math.log(1000)]], device=device)
    o = fmhatune.attention(attend[0], attend[1][:, :2], attend[2][:, :2], sinks=no_sink, config=config)
    assert o.flatten().tolist() == pytest.approx([0.7604] * 128, abs=2e-3)
    weight = math.exp(16 / math.sqrt(192))
    o, lse = fmhatune.attention(*attend, sinks=sink, return_lse=True, config=config)
    assert o.flatten().tolist() == pytest.approx([weight / (weight + 2000)] * 128, rel=4e-3)
    assert_close(lse, math.log(weight + 2000))


def test_each_head_of_an_e4m3_cache_has_its_scales(device):
    stored = rows([[0, 1]], device, 2).to(torch.float8_e4m3fn)
    q = rows([[1 / HD]], device, 2)
    k_scale, v_scale = torch.tensor([[math.log(3), math.log(7)], [4, 16]], device=device)
    o = attention_with_kvcache(q, stored, stored, scale=1, k_scale=k_scale, v_scale=v_scale, causal=True)
    assert o[0, 0, :, 0].tolist() == [3, 14]
    for scales in ({"k_scale": math.log(3), "v_scale": 8}, {"k_scale": k_scale[0], "v_scale": v_scale[:1] * 2}):
        assert attention_with_kvcache(q, stored, stored, scale=1, causal=True, **scales).unique().tolist() == [6]


def test_appending_to_an_e4m3_cache_divides_by_the_scale_and_saturates(device):
    k, v = torch.zeros(2, 1, 2, 1, HD, device=device).to(torch.float8_e4m3fn)
    new = rows([[3, 10_000]], device)
    o = attention_with_kvcache(new * 0, k, v, new * 0, new, cache_seqlens=0, v_scale=2.0, causal=True)
    assert v.float()[0, :, 0, 0].tolist() == [1.5, 448]
    assert torch.equal(o, rows([[3, 449.5]], device))


def test_queries_beyond_fp16s_range_over_an_e4m3_cache(device):
    stored = rows([[0, 1]], device).to(torch.float8_e4m3fn)
    for size in (2.0**40, 2.0**-40):
        q = rows([[size, size * 2.0**-30]], device)
        o = attention_with_kvcache(q.flip(1), stored, stored, k_scale=math.log(3) / size / HD, scale=1, causal=True)
        assert torch.equal(o, rows([[0, 0.75]], device))
