"""torch's own attention on our kernels, in the emulator and on a card."""

import inspect
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fmhatune
from support.gradients import assert_gradients, by_definition, leaves, loss_of

BOTH_PASSES = {"forward": 1, "backward": 1}


@contextmanager
def activated(table=None):
    calls = fmhatune.register_torch(table)
    attention.activate_flash_attention_impl("fmhatune")
    try:
        yield calls
    finally:
        attention.restore_flash_attention_impl()


def by_head(inputs):
    return [each.transpose(1, 2) for each in inputs]


def test_registering_changes_nothing_until_it_is_activated(plain_kernels):
    inputs, calls = by_head(leaves("cpu", 9)), fmhatune.register_torch()
    assert "fmhatune" in attention.list_flash_attention_impls()
    sdpa(*inputs)
    attention.activate_flash_attention_impl("fmhatune")
    sdpa(*inputs)
    attention.restore_flash_attention_impl()
    sdpa(*inputs)
    assert str(calls) == "fmhatune ran 1 forward call(s)"


def test_cpu_tensors_outside_the_emulator_are_left_alone():
    inputs = by_head(leaves("cpu", 9))
    with activated() as calls:
        found = torch.autograd.grad(sdpa(*inputs, is_causal=True).sum(), inputs)
    assert all(map(torch.equal, found, torch.autograd.grad(sdpa(*inputs, is_causal=True).sum(), inputs)))
    assert not (calls.served or calls.left)


@pytest.mark.parametrize("layout", ["by token", "by head", "fused"])
@pytest.mark.parametrize("flash_only", [False, True])
def test_sdpa_and_its_gradients(training_place, layout, flash_only):
    inputs = leaves(training_place.device, 40, batch=2)
    given = by_head(torch.stack(inputs, 2).unbind(2) if layout == "fused" else inputs)
    given = [each.contiguous() for each in given] if layout == "by head" else given
    backends = [SDPBackend.FLASH_ATTENTION, *([] if flash_only else [SDPBackend.CUDNN_ATTENTION])]
    with sdpa_kernel(backends):
        theirs = sdpa(*given, is_causal=True)
        with activated(training_place.table) as calls:
            o = sdpa(*given, is_causal=True)
            assert_gradients(loss_of(o.transpose(1, 2)), loss_of(by_definition(*inputs)[0]), inputs)
    assert (calls.served, calls.left, o.stride()) == (BOTH_PASSES, {}, theirs.stride())
    torch.testing.assert_close(o, theirs, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("seq_k", "options", "reason"),
    [
        (16, {"attn_mask": torch.ones(16, 16, dtype=torch.bool).triu()}, "it has a mask"),
        (24, {"is_causal": True}, "top left"),
        (16, {"scale": 1e31}, "scale"),
        pytest.param(16, {"dropout_p": 0.5}, "it has dropout", marks=pytest.mark.gpu),
    ],
)
def test_what_we_cannot_serve_goes_to_torch_and_is_said_once(training_place, caplog, seq_k, options, reason):
    device = training_place.device
    if "dropout_p" in options and device == "cpu":
        pytest.skip("torch has no fused kernel with dropout for a CPU")
    inputs = by_head(leaves(device, 16, seq_k))
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}

    def step():
        torch.manual_seed(0)
        o = sdpa(*inputs, **options)
        return o, *torch.autograd.grad(o.sum(), inputs)

    with activated(training_place.table) as calls:
        found = [step(), step()]
    torch.testing.assert_close(found[1], step(), equal_nan=True)
    (message,) = [record.message for record in caplog.records if "to torch" in record.message]
    assert (reason in message, reason in str(calls), calls.served) == (True, True, {})
    assert sum(count for (direction, _), count in calls.left.items() if direction == "forward") == 2


@pytest.mark.slow
def test_varlen_attn_and_its_gradients(training_place):
    inputs = leaves(training_place.device, 50)
    starts = torch.tensor([0, 13, 50], dtype=torch.int32, device=training_place.device)
    parts = zip(*(each.tensor_split([13], 1) for each in inputs), strict=True)
    expected = torch.cat([by_definition(*part)[0] for part in parts], 1)
    with activated(training_place.table) as calls:
        o = varlen.varlen_attn(*(each[0] for each in inputs), starts, starts, 37, 37, window_size=(-1, 0))
        assert_gradients(loss_of(o), loss_of(expected[0]), inputs)
    assert (calls.served, calls.left) == (BOTH_PASSES, {})
    torch.testing.assert_close(o.double(), expected[0], atol=1e-2, rtol=1e-2)


@pytest.mark.skipif("block_table" not in inspect.signature(varlen.varlen_attn).parameters, reason="needs torch 2.12")
def test_varlen_attn_with_pages_and_into_a_tensor(plain_kernels):
    q, k, v = (each.detach() for each in leaves("cpu", 3, 8))
    starts, lengths, table = (torch.tensor(each, dtype=torch.int32) for each in ([0, 3], [7], [[1, 0]]))
    pools, out = [each.view(2, 4, 2, 64).flip(0) for each in (k, v)], torch.empty_like(q[0])
    paged = {"window_size": (-1, 0), "seqused_k": lengths, "block_table": table}
    with activated() as calls:
        o = varlen.varlen_attn(q[0], *pools, starts, None, 3, 7, **paged)
        varlen.varlen_attn_out(out, q[0], k[0], v[0], starts, starts.new_tensor([0, 7]), 3, 7, window_size=(-1, 0))
    torch.testing.assert_close(o, by_definition(q, k[:, :7], v[:, :7])[0][0].bfloat16())
    assert (torch.equal(o, out), calls.served) == (True, {"forward": 2})


def assert_unchanged(model, run, table, calls_a_pass):
    """A step on our kernels is as close to the model's own in float32 as its own step in bf16 is."""

    def step(model):
        out = run(model)
        gradients = torch.autograd.grad(loss_of(out), list(model.parameters()), materialize_grads=True)
        return out.float(), torch.cat([each.float().flatten() for each in gradients])

    exact, theirs = step(model.bfloat16().float()), step(model.bfloat16())
    with activated(table) as calls:
        ours = step(model)
    assert (calls.served, calls.left) == (dict.fromkeys(BOTH_PASSES, calls_a_pass), {})
    for own, other, right in zip(ours, theirs, exact, strict=True):
        assert (own - right).norm() <= 1.5 * (other - right).norm() < 0.1 * right.norm()


def test_multi_head_attention_runs_unchanged(training_place):
    torch.manual_seed(0)
    model = nn.MultiheadAttention(128, 2, batch_first=True, device=training_place.device)
    x = torch.randn(2, 40, 128, device=training_place.device).bfloat16()
    mask = nn.Transformer.generate_square_subsequent_mask(40, training_place.device)

    def run(model):
        tokens = x.to(model.in_proj_weight.dtype)
        return model(tokens, tokens, tokens, need_weights=False, attn_mask=mask.to(tokens.dtype), is_causal=True)[0]

    assert_unchanged(model, run, training_place.table, 1)


@pytest.mark.gpu
@pytest.mark.dsl
def test_a_diffusers_transformer_runs_unchanged():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 64, "in_channels": 4, "num_layers": 2}
    model = diffusers.DiTTransformer2DModel(**sizes, sample_size=32, num_embeds_ada_norm=10).cuda().eval()
    latents, labels = torch.randn(2, 4, 32, 32, device="cuda").bfloat16(), torch.tensor([1, 7], device="cuda")
    assert_unchanged(model, lambda m: m(latents.to(m.dtype), labels, labels).sample, None, 2)


@pytest.mark.gpu
def test_a_program_that_asks_for_cudnn_gets_it_and_a_lower_right_bias_gets_us(gpu_training_table):
    inputs = leaves("cuda", 40, 72)
    with activated(gpu_training_table) as calls:
        o = sdpa(*by_head(inputs), attn_mask=causal_lower_right(40, 72)).transpose(1, 2)
        assert_gradients(loss_of(o), loss_of(by_definition(*inputs)[0]), inputs)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            o = sdpa(*by_head(leaves("cuda", 40)), is_causal=True)
        o.sum().backward()
    assert (calls.served, sorted(calls.left.values())) == (BOTH_PASSES, [1, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("operator", ["cudnn", "flash"])
@pytest.mark.parametrize("contiguous", [False, True])
def test_outputs_have_the_layouts_that_compiled_code_expects(gpu_training_table, operator, contiguous):
    inputs = [each.contiguous() if contiguous else each for each in by_head(leaves("cuda", 40, batch=2))]
    function = getattr(torch.ops.aten, f"_scaled_dot_product_{operator}_attention")

    def layouts():
        o, lse, *_ = function(*inputs, *((None, True) if operator == "cudnn" else ()), 0.0, True)
        return [(each.shape, each.stride()) for each in (o, lse, *torch.autograd.grad(o, inputs, o))]

    with activated(gpu_training_table) as calls:
        found = layouts()
    assert (found, calls.served) == (layouts(), BOTH_PASSES)
