"""Attention that autograd differentiates in float64, to hold the public calls' gradients against."""

import torch


def leaves(device, seq, seq_k=None, heads=2, kv_heads=2, batch=1):
    generator = torch.Generator().manual_seed(seq)
    shapes = [(batch, seq, heads, 64), *[(batch, seq_k or seq, kv_heads, 64)] * 2]
    return [torch.randn(each, generator=generator).to(device, torch.bfloat16).requires_grad_() for each in shapes]


def by_definition(q, k, v, sinks=None):
    """Causal attention's O and LSE."""
    q, k, v = (each.double().repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (q, k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / 8
    visible = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1)[..., : k.shape[1]], v), scores.logsumexp(-1)


def loss_of(*outputs):
    """A number that depends on every element of the outputs in another way."""
    weights = (torch.arange(each.numel(), device=each.device).view(each.shape).sin().bfloat16() for each in outputs)
    return sum((each.float() * weight).sum() for each, weight in zip(outputs, weights, strict=True))


def assert_gradients(loss, expected_loss, inputs):
    expected = torch.autograd.grad(expected_loss, inputs, materialize_grads=True)
    for got, right in zip(torch.autograd.grad(loss, inputs), expected, strict=True):
        assert got.dtype == right.dtype
        assert (got.double() - right.double()).norm() <= 0.008 * right.double().norm()
