"""`fmhatune.scaled_dot_product_attention`, held to torch's own."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torchs

from fmhatune import scaled_dot_product_attention as ours
from fmhatune.flash_attn import flash_attn_func
from support.gradients import assert_gradients, leaves, loss_of

pytestmark = pytest.mark.usefixtures("plain_kernels")


def operands(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


def assert_as_torch(inputs, *arguments, **options):
    found, expected = ours(*inputs, *arguments, **options), torchs(*(x.double() for x in inputs), *arguments, **options)
    torch.testing.assert_close(found, expected.bfloat16(), atol=1e-3, rtol=1e-2)
    assert found.is_contiguous() or not inputs[0].is_contiguous()


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.9}], ids=str)
@pytest.mark.parametrize(("seq", "seq_k"), [(5, 5), (3, 8), (8, 3), (1, 20), (6, 1)])
def test_the_causal_mask_aligns_to_the_top_left(seq, seq_k, options):
    assert_as_torch(operands((2, 3, seq, 16), (2, 3, seq_k, 16), (2, 3, seq_k, 16)), **options)


@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((5, 16), (7, 16), (7, 16), False),
        ((3, 5, 16), (3, 7, 16), (3, 7, 16), False),
        ((2, 3, 2, 5, 16), (2, 3, 2, 7, 16), (2, 3, 2, 7, 16), False),
        ((2, 4, 5, 16), (1, 1, 7, 16), (1, 1, 7, 16), False),
        ((2, 4, 5, 16), (7, 16), (4, 7, 16), False),
        ((1, 1, 5, 16), (2, 4, 7, 16), (2, 4, 7, 16), False),
        ((2, 6, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16), True),
        ((2, 6, 5, 16), (2, 2, 7, 16), (2, 3, 7, 16), True),
        ((2, 2, 5, 16), (2, 2, 7, 16), (2, 2, 7, 32), False),
        ((2, 2, 5, 20), (2, 2, 7, 20), (2, 2, 7, 3), False),
        ((0, 2, 5, 16), (0, 2, 7, 16), (0, 2, 7, 16), False),
        ((2, 2, 5, 16), (2, 2, 0, 16), (2, 2, 0, 16), False),
    ],
)
def test_shapes_broadcast_as_in_torch(q, k, v, enable_gqa):
    assert_as_torch(operands(q, k, v), enable_gqa=enable_gqa)


def test_arguments_by_position_and_heads_inside_tokens():
    inputs = [each.transpose(1, 2) for each in operands(*[(2, 6, 3, 16)] * 3)]
    assert_as_torch(inputs, None, 0.0, True)
    assert ours(*inputs).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_torchs_causal_biases(bias):
    assert_as_torch(operands((1, 2, 3, 16), (1, 2, 8, 16), (1, 2, 8, 16)), attn_mask=bias(3, 8))


def test_autocast_gives_its_type():
    q, k, v = (each.float() for each in operands(*[(1, 2, 5, 16)] * 3))
    with torch.autocast("cpu", torch.bfloat16):
        assert ours(q, k.half(), v).dtype == torchs(q, k.half(), v).dtype == torch.bfloat16


Q, K = operands((2, 4, 5, 16), (2, 2, 5, 16))


@pytest.mark.parametrize(
    ("inputs", "options", "reason"),
    [
        ((Q, Q, Q), {"attn_mask": torch.ones(5, 5, dtype=torch.bool)}, "attn_mask"),
        ((Q, Q, Q), {"attn_mask": causal_lower_right(5, 6)}, "5 queries and 5 keys"),
        ((Q, Q, Q), {"dropout_p": 0.1}, "dropout_p"),
        ((Q, Q, Q), {"is_causal": 0.5}, "is_causal"),
        ((Q, Q, Q), {"scale": -1.0}, "scale"),
        ((Q, K, K), {}, "enable_gqa"),
        ((Q[:, :3], K, K), {"enable_gqa": True}, "heads"),
        ((Q, Q.repeat(2, 1, 1, 1)[:3], Q), {}, "batch sizes"),
        ((Q, Q, Q[:, :, :4]), {"is_causal": True}, "shapes do not agree"),
        ((Q.float(), Q.float(), Q.float()), {}, "float32"),
        ((Q, None, Q), {}, "must be tensors"),
    ],
)
def test_refusals_name_their_cause(inputs, options, reason):
    with pytest.raises(ValueError, match=reason):
        ours(*inputs, **options)


@pytest.mark.dsl
def test_keys_that_no_query_sees_get_no_gradient(emulated_card):
    inputs = leaves("cpu", 30, 50)
    by_head = [each.transpose(1, 2) for each in inputs]
    expected = torchs(*(each.double() for each in by_head), is_causal=True)
    assert_gradients(loss_of(ours(*by_head, is_causal=True)), loss_of(expected), inputs)


def test_the_drop_in_functions_compile_as_one_graph():
    def model(q, k):
        o = ours(q, k, k, is_causal=True, enable_gqa=True).transpose(1, 2)
        return flash_attn_func(o, o, o, window_size=(2, -1), softcap=3.0)

    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(Q, K), model(Q, K))
