import subprocess
import sys

import numpy as np
import pytest
import torch

import fmhatune
from fmhatune.operations.forward.reference import reference
from fmhatune.runtime import planned, shortcuts
from fmhatune.runtime.backend import current_backend


@pytest.fixture
def attend(place):
    return fmhatune.load(place.table) if place.table else fmhatune.attention


def inputs(place, seq, seq_k=None, batch=1):
    generator, lengths = torch.Generator().manual_seed(seq), (seq, seq_k or seq, seq_k or seq)
    shapes = [(batch, length, heads, 64) for length, heads in zip(lengths, (2, 1, 1), strict=True)]
    return [torch.randn(shape, generator=generator).to(place.device, torch.bfloat16) for shape in shapes]


def assert_right(o, q, k, v, scale=0.125):
    expected = reference(q, k, v, True, scale).o
    assert (o - expected).norm() <= 0.004 * expected.norm()


@pytest.mark.parametrize("seq", [1, 1025, 4095, 4097])
def test_lengths_that_were_not_tuned(place, attend, seq):
    q, k, v = inputs(place, seq)
    assert_right(attend(q, k, v, causal=True), q, k, v)


def test_a_repeated_shape_takes_new_data_scales_and_addresses(place, attend):
    q, k, v = inputs(place, 70, 200, batch=2)
    first, lse = attend(q, k, v, causal=True, return_lse=True)
    again, other = attend(-q, k, v, causal=True, return_lse=True)
    assert_right(first, q, k, v)
    assert_right(again, -q, k, v)
    torch.testing.assert_close(other, reference(-q, k, v, True, 0.125).lse, atol=1e-3, rtol=0)
    assert not torch.equal(lse, other)
    assert_right(attend(q, k, v, causal=True, scale=0.3), q, k, v, 0.3)
    misaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape)
    for _ in range(2):
        assert torch.equal(attend(q, k, v, causal=True), first)
        assert torch.equal(attend(misaligned, k, v, causal=True), first)
        assert torch.equal(attend(q, k.expand(-1, -1, 2, -1), v.expand(-1, -1, 2, -1), causal=True), first)


@pytest.mark.parametrize("guards", [True, False])
def test_a_call_is_not_taken_for_the_one_before(place, attend, monkeypatch, guards):
    current_backend().latest.clear()
    current_backend().by_layout.clear()
    if not guards:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    q, k, v = inputs(place, 20, 30)
    spaced = v.repeat_interleave(2, dim=-1)[..., ::2]
    for tensors in [(q, k, v), (q[:, :9], k, v), (q, k[:, :9], v[:, :9]), (q, k, k), (q, k, spaced)] * 2:
        assert_right(attend(q, k, v, causal=True), q, k, v)
        assert_right(attend(*tensors, causal=True), *tensors)
    elsewhere = [(v.cpu(), "one device")] if v.is_cuda else []
    for other, cause in [(v.half(), "all bfloat16"), (v[:, :9], "do not agree"), *elsewhere]:
        with pytest.raises(ValueError, match=cause):
            attend(q, k, other, causal=True)
    assert attend(q, k, v.requires_grad_(), causal=True).requires_grad


def test_a_repeat_builds_no_key(place, attend, monkeypatch):
    q, k, v = inputs(place, 21)
    attend(q, k, v, causal=True)
    monkeypatch.setattr(planned, "_layout", lambda *_: pytest.fail("torch's guards no longer know a repeat"))
    assert_right(attend(-q, k, v, causal=True), -q, k, v)


def test_numpy_scalars_are_numbers(place, attend):
    q, k, v = inputs(place, 21)
    for _ in range(2):
        o = attend(q, k, v, np.True_, np.float32(0.25), (np.int64(-1), np.int32(0)), np.float32(0), dropout=np.int8(0))
        assert torch.equal(o, attend(q, k, v, 1, 0.25))


def test_without_torchs_private_names_the_dispatcher_serves(place, attend, monkeypatch):
    q, k, v = inputs(place, 22)
    monkeypatch.setattr(shortcuts, "_private", lambda name: None)
    monkeypatch.setattr(shortcuts, "_dispatch_modes", lambda: 1)
    for _ in range(2):
        assert_right(attend(q, k, v, causal=True), q, k, v)


def test_packed_batches(place):
    varlen = fmhatune.load(place.table).varlen if place.table else fmhatune.attention_varlen
    q, k, v = (tensor[0] for tensor in inputs(place, 300))
    for middle in (100, 7):
        starts = torch.tensor([0, middle, middle, 300], device=place.device)
        o, lse = varlen(q, k, v, starts, starts, np.int64(293), 293, causal=True, return_lse=True)
        assert lse.shape == (2, 300)
        for rows in (slice(middle), slice(middle, 300)):
            assert_right(o[None, rows], q[None, rows], k[None, rows], v[None, rows])


def test_nothing_to_attend_to(place, attend):
    q, k, v = inputs(place, 5)
    o, lse = attend(q, k[:, :0], v[:, :0], causal=True, return_lse=True)
    assert (o == 0).all()
    assert (lse == -torch.inf).all()
    assert attend(q[:0], k[:0], v[:0], causal=True).shape == (0, 5, 2, 64)


def test_it_compiles_as_one_graph(place, attend):
    def layer(q, k, v):
        o, lse = attend(q * 2, k, v, causal=True, return_lse=True)
        return -o, lse

    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if place.device == "cuda" else "aot_eager")
    for seq in (33, 150, 201):  # The second makes the length symbolic.
        q, k, v = inputs(place, seq)
        assert all(map(torch.equal, compiled(q, k, v), layer(q, k, v)))


@pytest.mark.dsl
def test_the_operator_keeps_torchs_rules(emulated_card):
    q = torch.randn(2, 40, 2, 64).bfloat16()
    arguments = (q, q, q, [], True, None, None, None, True, None, "")
    assert fmhatune.attention is not None
    assert set(torch.library.opcheck(torch.ops.fmhatune.attention, arguments).values()) == {"SUCCESS"}
    starts = torch.tensor([0, 11, 40], dtype=torch.int32)

    def packed(x):
        return fmhatune.attention_varlen(x, x, x, starts, starts, 29, 29, causal=True, config={"tile_n": 128})

    assert torch.equal(torch.compile(packed, fullgraph=True, backend="aot_eager")(q[0]), packed(q[0]))


@pytest.mark.gpu
def test_it_runs_on_the_callers_stream_and_in_a_graph(gpu_table):
    attend, graph = fmhatune.load(gpu_table), torch.cuda.CUDAGraph()
    q, k, v = torch.randn(3, 2, 700, 4, 64, device="cuda", dtype=torch.bfloat16)
    attend(q, k, v, causal=True)
    with torch.cuda.graph(graph):  # A launch on any stream but the capturing one would not be replayed.
        o = attend(q, k, v, causal=True)
    q.normal_()
    graph.replay()
    assert_right(o, q, k, v)


X = torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("tensors", "keywords", "cause"),
    [
        ([X] * 3, {}, "CUDA tensors"),
        ([X[0]] * 3, {}, "must be tensors"),
        ([X[..., :7]] * 3, {}, "hd 7"),
        ([X.to(torch.float8_e4m3fn)] * 3, {}, "float8"),
        ([X] * 3, {"dropout_p": 0.1}, "dropout is not supported"),
        ([X] * 3, {"attn_mask": X}, "arbitrary mask"),
        ([X] * 3, {"block_table": X}, "paged KV"),
        ([X] * 3, {"window": (3,)}, "window must be"),
        ([X] * 3, {"window": {}}, "window must be"),
        ([X] * 3, {"softcap": -1}, "softcap must be"),
        ([X] * 3, {"scale": float("nan")}, "scale must be"),
        ([X] * 3, {"config": 3}, "config must be"),
        ([X] * 3, {"causal": 0.125}, "causal must be True or False, not 0.125"),
        ([X] * 3, {"causal": "no"}, "causal must be"),
    ],
)
def test_bad_arguments(tensors, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        fmhatune.attention(*tensors, **keywords)


def test_calling_loads_neither_the_search_nor_the_store():
    code = "import sys, fmhatune as f; f.attention, f.load, f.emulate, f.register_transformers; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "fmhatune.runtime.planned" in loaded
    assert not {"optuna", "sqlalchemy", "pandas", "cutlass"} & set(loaded)
