"""Gradients through the public calls, and `out`."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fmhatune
from fmhatune.runtime import planned
from support.gradients import assert_gradients, by_definition, leaves, loss_of


@pytest.fixture
def ours(training_place):
    table = training_place.table and fmhatune.load(training_place.table)
    dense, varlen = (table, table.varlen) if table else (fmhatune.attention, fmhatune.attention_varlen)
    return SimpleNamespace(attend=dense, varlen=varlen, device=training_place.device)


@pytest.mark.parametrize("used", [slice(1), slice(1, 2), slice(2)], ids=["O", "LSE", "both"])
def test_gradients_of_o_and_the_lse(ours, used):
    inputs = leaves(ours.device, 70, 150, batch=2)
    outputs = ours.attend(*inputs, causal=True, return_lse=True)
    assert_gradients(loss_of(*outputs[used]), loss_of(*by_definition(*inputs)[used]), inputs)


def test_only_the_inputs_and_the_outputs_are_saved(ours):
    inputs, saved = leaves(ours.device, 40), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        outputs = ours.attend(*inputs, causal=True, return_lse=True)
    assert sorted(each.data_ptr() for each in saved) == sorted(each.data_ptr() for each in (*inputs, *outputs))


def test_a_repeated_step_is_planned_and_takes_any_gradient(ours, monkeypatch):
    fused = torch.stack(leaves(ours.device, 33), 2).detach().requires_grad_()
    ours.attend(*fused.unbind(2), causal=True).sum().backward()
    monkeypatch.setattr(planned, "launch", lambda *_: pytest.fail("the call was planned again"))
    o = ours.attend(*(-fused).unbind(2), causal=True)
    assert_gradients(o.sum(), by_definition(*(-fused).unbind(2))[0].sum(), [fused])


def test_inference_on_tensors_that_need_gradients_records_nothing(ours):
    inputs = leaves(ours.device, 40)
    with torch.no_grad():
        plain = ours.attend(*inputs, causal=True)
    ours.attend(*(each.detach() for each in inputs), causal=True)
    recorded = ours.attend(*inputs, causal=True)
    assert (plain.requires_grad, recorded.requires_grad) == (False, True)
    assert torch.equal(plain, recorded)


def test_a_packed_batch_keeps_its_sequences_and_its_padding_apart(ours):
    inputs = leaves(ours.device, 230, kv_heads=1)
    starts = torch.tensor([3, 140, 140, 200], device=ours.device)
    poisoned = [each[0].index_fill(0, starts.new_tensor([0, 200, 229]), torch.nan) for each in inputs]
    o = ours.varlen(*poisoned, starts, starts, 137, 137, causal=True)
    expected = [by_definition(*(each[:, rows] for each in inputs))[0][0] for rows in (slice(3, 140), slice(140, 200))]
    assert_gradients(loss_of(o[3:200]), loss_of(torch.cat(expected)), inputs)


def test_nothing_to_attend_to_has_no_gradient(ours):
    q, k, v = leaves(ours.device, 5)
    gradients = torch.autograd.grad(ours.attend(q, k[:, :0], v[:, :0], causal=True).sum(), (q, k, v))
    assert not any(each.any() for each in gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(ours, reentrant):
    inputs = [each.detach().float().requires_grad_() for each in leaves(ours.device, 50)]
    with torch.autocast(ours.device, torch.bfloat16):
        o = checkpoint(ours.attend, *inputs, True, use_reentrant=reentrant)
    assert o.dtype == torch.bfloat16
    loss_of(o).backward()
    for each, right in zip(inputs, torch.autograd.grad(loss_of(by_definition(*inputs)[0]), inputs), strict=True):
        assert (each.grad - right).norm() <= 0.008 * right.norm()


def test_it_compiles_as_one_graph_for_any_length(ours):
    def layer(q, k, v):
        return ours.attend(q, k, -v, causal=True, return_lse=True)

    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if ours.device == "cuda" else "aot_eager"
    )
    for seq in (40, 67):
        q, k, v = inputs = leaves(ours.device, seq)
        assert_gradients(loss_of(*compiled(*inputs)), loss_of(*by_definition(q, k, -v)), inputs)


def test_out_is_written_in_place(ours):
    q, k, v = (each.detach() for each in leaves(ours.device, 40))
    expected, expected_lse = ours.attend(q, k, v, causal=True, return_lse=True)
    for out in [q.new_empty(1, 40, 2, 128)[..., 64:], q.new_empty(1, 40, 2, 128)[..., ::2]] * 2:
        o, lse = ours.attend(q, k, v, causal=True, return_lse=True, out=out.zero_())
        assert o is out
        assert torch.equal(out, expected)
        assert torch.equal(lse, expected_lse)
    starts, keys = torch.tensor([0, 40], device=ours.device), k[0].clone()
    assert ours.varlen(q[0], keys, v[0], starts, starts, 40, 40, causal=True, out=keys) is keys
    torch.testing.assert_close(keys, expected[0], atol=0.02, rtol=0)
    with pytest.raises(ValueError, match="out must be a tensor of"):
        ours.attend(q, k, v, causal=True, out=q[:, 1:])
    with pytest.raises(ValueError, match="when an input needs gradients"):
        ours.attend(q.requires_grad_(), k, v, causal=True, out=expected)


@pytest.mark.dsl
def test_the_backward_pass_may_run_after_the_emulator_has_been_left():
    inputs = [*leaves("cpu", 90, 70, heads=4), torch.tensor([0.5, -1, 2, 4], requires_grad=True)]
    with fmhatune.emulating("sm90"):
        outputs = fmhatune.attention(*inputs[:3], causal=True, return_lse=True, sinks=inputs[3], deterministic=True)
    assert_gradients(loss_of(*outputs), loss_of(*by_definition(*inputs)), inputs)


@pytest.mark.dsl
def test_torchs_deterministic_mode_gives_the_same_bits_on_every_seed():
    q, k, v = (torch.zeros(1, 1, heads, 64, dtype=torch.bfloat16, requires_grad=True) for heads in (3, 1, 1))
    do = torch.tensor([2.0**25, 1, -(2.0**25)])[:, None].expand(1, 1, 3, 64).bfloat16()
    sinks, gradients = torch.full((3,), -torch.inf), []
    torch.use_deterministic_algorithms(True)
    try:
        for seed in range(3):
            with fmhatune.emulating("sm90", seed):
                gradients += torch.autograd.grad(fmhatune.attention(q, k, v, causal=True, sinks=sinks), v, do)
                with pytest.raises(ValueError, match="deterministic"):
                    adding = {"generator": "backward", "dq_path": "tma", "dq_tile_n": 0}
                    fmhatune.attention(q, k, v, causal=True, sinks=sinks, config=adding).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(each, gradients[0]) for each in gradients)


@pytest.mark.gpu
def test_a_training_step_replays_in_a_cuda_graph(gpu_training_table):
    attend, inputs = fmhatune.load(gpu_training_table), leaves("cuda", 300)

    def step():
        return torch.autograd.grad(loss_of(attend(*inputs, causal=True)), inputs)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    inputs[0].detach().neg_()
    graph.replay()
    for got, right in zip(replayed, torch.autograd.grad(loss_of(by_definition(*inputs)[0]), inputs), strict=True):
        assert (got.float() - right.float()).norm() <= 0.008 * right.float().norm()
