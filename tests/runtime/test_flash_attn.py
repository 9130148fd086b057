"""`fmhatune.flash_attn`, held to what flash-attn 2 documents of each argument."""

import inspect

import pytest
import torch

from fmhatune.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from fmhatune.runtime import training
from support.gradients import assert_gradients, by_definition, leaves, loss_of

pytestmark = pytest.mark.usefixtures("plain_kernels")
MASKS = "softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0"
OPTIONS = f"dropout_p=0.0 {MASKS} alibi_slopes=None deterministic=False return_attn_probs=False"
SHARED = [
    {},
    {"softmax_scale": 0.7},
    {"causal": True},
    {"window_size": (2, 1)},
    {"window_size": [2, -1]},
    {"window_size": (-7, 1)},
    {"window_size": (3, 2), "causal": True},
    {"softcap": 0.5},
    {"softcap": -1.0},
]


def rows(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def documented(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """O and the LSE of one sequence of (seq, heads, hd)."""
    group = q.shape[1] // k.shape[1]
    q, k, v = q.double(), k.double().repeat_interleave(group, 1), v.double().repeat_interleave(group, 1)
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap > 0 else scores
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    left, right = (side if side >= 0 else torch.inf for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(0), v), scores.logsumexp(-1)


def assert_close(o, lse, expected):
    torch.testing.assert_close(o, expected[0].bfloat16(), atol=1e-3, rtol=1e-2)
    torch.testing.assert_close(lse, expected[1].float())


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (flash_attn_func, f"q k v {OPTIONS}"),
        (
            flash_attn_varlen_func,
            f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {OPTIONS} block_table=None",
        ),
        (
            flash_attn_with_kvcache,
            "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None"
            f" cache_leftpad=None block_table=None {MASKS} rotary_interleaved=True alibi_slopes=None num_splits=0"
            " return_softmax_lse=False",
        ),
    ],
)
def test_the_order_names_and_defaults_of_the_arguments(function, parameters):
    found = inspect.signature(function).parameters.values()
    assert [str(each.replace(annotation=each.empty)).replace(" ", "") for each in found] == parameters.split()
    assert {each.kind for each in found} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


@pytest.mark.parametrize("options", SHARED, ids=str)
@pytest.mark.parametrize(("seq", "seq_k", "hd"), [(2, 5, 16), (5, 2, 16), (9, 9, 20)])
def test_a_dense_batch(options, seq, seq_k, hd):
    q, k, v = rows(2, seq, 6, hd), rows(2, seq_k, 2, hd), rows(2, seq_k, 2, hd + 1)[..., 1:]
    o, lse, probabilities = flash_attn_func(q, k, v, **options, return_attn_probs=True)
    for n in range(2):
        assert_close(o[n], lse[n], documented(q[n], k[n], v[n], **options))
    assert probabilities.numel() == 0
    assert torch.equal(flash_attn_func(q, k, v, **options), o)


@pytest.mark.parametrize("options", SHARED, ids=str)
@pytest.mark.parametrize("paged", [False, True])
def test_a_packed_batch(options, paged):
    q, k, v = rows(7, 4, 16), rows(12, 2, 16), -rows(12, 2, 16).roll(1, 0)
    stored, table = (k, v), None
    if paged:
        stored, table = [each.view(3, 4, 2, 16).flip(0) for each in (k, v)], int32([2, 1], [0, 0])
    packing = (int32(0, 2, 7), int32(0, 8, 11), 5, 8)
    o, lse, _ = flash_attn_varlen_func(q, *stored, *packing, **options, return_attn_probs=True, block_table=table)
    for queries, keys in ((slice(0, 2), slice(0, 8)), (slice(2, 7), slice(8, 11))):
        assert_close(o[queries], lse[:, queries], documented(q[queries], k[keys], v[keys], **options))
    assert torch.equal(flash_attn_varlen_func(q, *stored, *packing, **options, block_table=table), o)


@pytest.mark.parametrize("options", [*SHARED, {"num_splits": 4, "rotary_interleaved": False}], ids=str)
@pytest.mark.parametrize(
    ("where", "lengths", "homes"),
    [
        ({"cache_seqlens": int32(3, 6)}, (3, 6), (0, 1)),
        ({"cache_seqlens": 4}, (4, 4), (0, 1)),
        ({"cache_seqlens": int32(5, 0), "cache_batch_idx": int32(2, 0)}, (5, 0), (2, 0)),
    ],
)
def test_a_cache_is_appended_to_in_place(options, where, lengths, homes):
    q, k, v = rows(2, 2, 4, 16), rows(2, 2, 2, 16), -rows(2, 2, 2, 16).flip(1)
    caches = [rows(3, 8, 2, 16), rows(3, 8, 2, 16).flip(1)]
    expected = [cache.clone() for cache in caches]
    o, lse = flash_attn_with_kvcache(q, *caches, k, v, **where, **options, return_softmax_lse=True)
    masks = {name: value for name, value in options.items() if name in MASKS}
    for n, (length, home) in enumerate(zip(lengths, homes, strict=True)):
        expected[0][home, length : length + 2], expected[1][home, length : length + 2] = k[n], v[n]
        assert_close(o[n], lse[n], documented(q[n], *(each[home, : length + 2] for each in expected), **masks))
    assert all(map(torch.equal, caches, expected))


def test_a_cache_is_full_unless_it_has_lengths_and_may_be_paged():
    q, k, v = rows(1, 1, 2, 16), rows(1, 8, 2, 16), rows(1, 8, 2, 16).flip(1)
    o, lse = flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)
    assert_close(o[0], lse[0], documented(q[0], k[0], v[0]))
    pools = (each.view(2, 4, 2, 16).flip(0) for each in (k, v))
    assert torch.equal(flash_attn_with_kvcache(q, *pools, cache_seqlens=8, block_table=int32([1, 0])), o)


Q, SOME = rows(1, 4, 2, 16), torch.ones(2)
PACKED = (Q[0], Q[0], Q[0], int32(0, 4), int32(0, 4), 4, 4)


@pytest.mark.parametrize(
    ("function", "arguments", "asked"),
    [
        *((flash_attn_func, (Q, Q, Q), asked) for asked in ({"dropout_p": 0.1}, {"alibi_slopes": SOME})),
        *((flash_attn_varlen_func, PACKED, asked) for asked in ({"dropout_p": 0.1}, {"alibi_slopes": SOME})),
        *(
            (flash_attn_with_kvcache, (Q, Q, Q), {name: SOME})
            for name in ("rotary_cos", "rotary_sin", "cache_leftpad", "alibi_slopes")
        ),
        (flash_attn_with_kvcache, (Q, Q, Q), {"cache_batch_idx": int32(0), "block_table": int32([0])}),
        (flash_attn_with_kvcache, (Q, Q, Q), {"cache_batch_idx": [0]}),
    ],
)
def test_what_we_lack_is_refused_by_name(function, arguments, asked):
    with pytest.raises(ValueError, match=next(iter(asked))):
        function(*arguments, **asked)


def test_deterministic_reaches_the_backward_pass(monkeypatch):
    seen, q = [], Q.clone().requires_grad_()
    monkeypatch.setattr(
        training, "launch_backward", lambda given, *rest: seen.append(rest[-1]) or [q + n for n in (0, 1, 2)]
    )
    for deterministic in (False, True):
        flash_attn_func(q, Q, Q, deterministic=deterministic).sum().backward()
        flash_attn_varlen_func(q[0], *PACKED[1:], deterministic=deterministic).sum().backward()
    assert seen == [False, False, True, True]


@pytest.mark.dsl
def test_real_kernels_differentiate_and_take_rows_of_a_cache_as_pages(emulated_card):
    inputs = leaves("cpu", 30, 50)
    o = flash_attn_func(*inputs, 0.0, None, True)
    assert_gradients(loss_of(o), loss_of(by_definition(*inputs)[0]), inputs)
    q, k, v = (each.detach() for each in leaves("cpu", 1, 37, heads=8, batch=3))
    where = {"cache_seqlens": int32(37, 20), "cache_batch_idx": int32(2, 0)}
    o = flash_attn_with_kvcache(q[:2], k, v, **where, causal=True)
    for n, home, length in ((0, 2, 37), (1, 0, 20)):
        expected, _ = documented(q[n], k[home, :length], v[home, :length])
        torch.testing.assert_close(o[n].double(), expected, atol=1e-2, rtol=1e-2)
