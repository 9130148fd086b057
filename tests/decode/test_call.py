"""`attention_with_kvcache` as its users call it."""

import pytest
import torch

import fmhatune
from fmhatune import attention_with_kvcache
from fmhatune.operations.forward.reference import reference
from fmhatune.operations.forward.tolerance import compare
from fmhatune.runtime.backend import Backend, current_backend

BATCH, HEADS, KV_HEADS, HD, PAGE = 3, 4, 2, 64, 16


def normal(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def assert_right(o, q, k, v):
    assert compare({"o": o}, reference(q, k, v, True, HD**-0.5, torch.float64)).status == "ok"


class Paged:
    """A shuffled pool that holds K and V as views, beside the dense tensors that it stands for."""

    def __init__(self, device, pages=4):
        torch.manual_seed(0)
        self.dense = normal(device, 2, BATCH, pages * PAGE, KV_HEADS, HD)
        self.table = torch.randperm(BATCH * pages, device=device).int().view(BATCH, pages)
        self.pool = torch.empty(BATCH * pages, 2, PAGE, KV_HEADS, HD, dtype=torch.bfloat16, device=device)
        self.pool[self.table.flatten().long()] = self.dense.reshape(2, -1, PAGE, KV_HEADS, HD).transpose(0, 1)
        self.lengths = torch.tensor([14, 0, 40], dtype=torch.int32, device=device)

    def step(self, q, k, v, **options):
        cache = {"cache_seqlens": self.lengths, "page_table": self.table, "causal": True}
        return attention_with_kvcache(q, *self.pool.unbind(1), k, v, **cache, **options)

    def check_step(self, o, q, k, v):
        for index, length in enumerate(self.lengths.tolist()):
            self.dense[:, index, length] = torch.stack([k[index, 0], v[index, 0]])
            assert_right(o[index, None], q[index, None], *self.dense[:, index, None, : length + 1])
        self.lengths += 1


def token(device):
    """Q, K and V of one step, as views of one projection."""
    return normal(device, BATCH, 1, HEADS + 2 * KV_HEADS, HD).split([HEADS, KV_HEADS, KV_HEADS], 2)


def test_a_cache_grows_step_by_step(device):
    cache = Paged(device)
    for _ in range(4):
        qkv = token(device)
        cache.check_step(cache.step(*qkv), *qkv)


def test_packed_queries_give_what_dense_ones_do(device):
    qkv, dense, packed = token(device), Paged(device), Paged(device)
    o, lse = dense.step(*qkv, return_lse=True)
    starts = torch.arange(BATCH + 1, device=device)  # int64, which is converted
    packed_o, packed_lse = packed.step(*(each[:, 0] for each in qkv), cu_seqlens_q=starts, return_lse=True)
    assert torch.equal(packed_o, o[:, 0])
    assert torch.equal(packed_lse, lse[..., 0].T)
    assert torch.equal(packed.pool, dense.pool)


def test_out_may_have_any_strides(device):
    q, k, v = token(device)
    expected = Paged(device).step(q, k, v)
    for out in (torch.empty_like(expected), q.new_empty(HD, HEADS, 1, BATCH).permute(3, 2, 1, 0)):
        assert Paged(device).step(q.mT.contiguous().mT, k, v, out=out) is out
        assert torch.equal(out, expected)


def test_calls_with_nothing_to_attend_to(device):
    q, cache = token(device)[0], Paged(device)
    assert attention_with_kvcache(q[:, :0], *cache.dense, causal=True).shape == (BATCH, 0, HEADS, HD)
    assert attention_with_kvcache(q[:0], *cache.dense[:, :0], causal=True).shape == (0, 1, HEADS, HD)
    o, lse = attention_with_kvcache(
        q, *cache.pool.unbind(1), page_table=cache.table[:, :0], causal=True, return_lse=True
    )
    assert not o.any()
    assert lse.isneginf().all()


def test_it_compiles_as_one_graph_and_still_appends(device):
    cache = Paged(device)
    compiled = torch.compile(cache.step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for _ in range(2):
        qkv = token(device)
        cache.check_step(compiled(*qkv), *qkv)


def test_new_lengths_are_not_planned_anew(device, monkeypatch):
    backend, loads = type(current_backend()), []
    load = backend.load
    monkeypatch.setattr(backend, "load", lambda *arguments: loads.append(arguments[-1]) or load(*arguments))
    monkeypatch.setattr(current_backend(), "flexible", {})
    q, dense = token(device)[0], Paged(device).dense
    for keys in (33, 47, 64):
        k, v = dense[:, :, :keys].contiguous()
        assert_right(attention_with_kvcache(q, k, v, causal=True), q, k, v)
        assert_right(fmhatune.attention(q, k, v, causal=True), q, k, v)
    assert [problem.cache for problem in loads] == [True, False]


@pytest.mark.gpu
@pytest.mark.dsl
def test_one_graph_serves_a_cache_that_grows_and_no_call_waits():
    assert type(current_backend()) is Backend
    cache, graph, qkv = Paged("cuda", pages=40), torch.cuda.CUDAGraph(), token("cuda")
    cache.step(*qkv)
    torch.cuda.set_sync_debug_mode("error")
    try:
        cache.step(*qkv)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        o = cache.step(*qkv)
    for _ in range(300):
        for each in qkv:
            each.normal_()
        graph.replay()
        cache.check_step(o, *qkv)


Q, CACHE = torch.zeros(2, 1, 4, 64, dtype=torch.bfloat16), torch.zeros(2, 8, 2, 64, dtype=torch.bfloat16)
NEW, FP8 = CACHE[:, :1], CACHE.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "keywords", "cause"),
    [
        ((Q, CACHE, CACHE), {}, "CUDA tensors"),
        ((Q[0], CACHE, CACHE), {}, "q must be a tensor"),
        ((Q, CACHE[0], CACHE[0]), {}, "k_cache and v_cache must be"),
        ((Q, CACHE, CACHE[:, :4]), {}, "shapes do not agree"),
        ((Q, CACHE.half(), CACHE.half()), {}, "both caches of its type"),
        ((Q, FP8, CACHE), {}, "both caches of its type"),
        ((Q[:, :, :3], CACHE, CACHE), {}, "multiple of kv_heads"),
        ((Q, CACHE[:1], CACHE[:1]), {}, "needs a batch of 2"),
        ((Q, CACHE, CACHE, NEW), {"cache_seqlens": 0}, "must both be given"),
        ((Q, CACHE, CACHE, NEW, NEW), {}, "needs cache_seqlens"),
        ((Q, CACHE, CACHE, Q, Q), {"cache_seqlens": 0}, r"must be of \(2, 1, 2, 64\)"),
        ((Q, CACHE, CACHE), {"cache_seqlens": torch.zeros(2)}, "cache_seqlens must be an int32 tensor"),
        ((Q, CACHE, CACHE), {"cache_seqlens": -1}, "0 or more"),
        ((Q, CACHE, CACHE), {"cache_seqlens": torch.zeros(3).int()}, "is for 3 sequences"),
        ((Q, CACHE, CACHE), {"cache_seqlens": torch.zeros(2, device="meta").int()}, "on the device of q"),
        ((Q, CACHE, CACHE), {"page_table": torch.zeros(2).int()}, "page_table must be"),
        ((Q, CACHE, CACHE), {"k_scale": 2.0}, "are for a float8_e4m3fn cache"),
        ((Q, FP8, FP8), {"k_scale": torch.ones(4)}, "a scale for each KV head"),
        ((Q, FP8, FP8), {"v_scale": float("nan")}, "finite number"),
        ((Q[..., :24], FP8[..., :24], FP8[..., :24]), {}, "multiples of 16"),
        ((Q, CACHE, CACHE), {"out": Q.float()}, "out must be"),
        ((Q, CACHE, CACHE), {"window": {}}, "window must be"),
        ((Q, CACHE, CACHE), {"max_seqlen_q": 1.5}, "max_seqlen_q"),
        ((Q.clone().requires_grad_(), CACHE, CACHE), {}, "no backward pass"),
        ((Q, CACHE.mT.contiguous().mT, CACHE), {}, "k_cache is used in place"),
    ],
)
def test_bad_calls_are_refused(tensors, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        attention_with_kvcache(*tensors, **keywords)


def test_a_packed_batch_of_single_queries_with_no_cache(device):
    torch.manual_seed(0)
    q, (k, v) = normal(device, 2, HEADS, HD), normal(device, 2, 300, KV_HEADS, HD)
    starts_q, starts_k = torch.tensor([[0, 1, 2], [0, 290, 300]], dtype=torch.int32, device=device)
    o = fmhatune.attention_varlen(q, k, v, starts_q, starts_k, 1, 290, causal=True, config={"generator": "decode"})
    for row, keys in enumerate([slice(0, 290), slice(290, 300)]):
        assert_right(o[None, row, None], q[None, row, None], k[None, keys], v[None, keys])
