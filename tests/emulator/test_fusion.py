"""A multiplication and an addition become one FMA where PTX allows it, if the seed says so."""

import pytest
import torch

from emulator.handmade import apply

A, B = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
C = A * B
LOST = (A.double() * B.double() - C.double()).float()  # What rounding the product loses, which only an FMA sees.


def test_the_seed_decides_unless_the_caller_does():
    def fused(**options):
        return bool(apply("mul.f32 D, A, B; sub.f32 D, D, C", torch.float32, A, B, C, **options).any())

    assert [fused(seed=seed) for seed in range(7)] == [True, True, True, False, False, False, True]
    assert [fused(seed=0, fuse=False), fused(seed=3, fuse=True)] == [False, True]


@pytest.mark.parametrize(
    ("code", "sign"),
    [
        ("mul.f32 %r0, A, B; sub.f32 D, %r0, C", 1),
        ("mul.f32 %r0, A, B; sub.f32 D, C, %r0", -1),
        ("mul.f32 A, A, B; mov.b32 B, 0; neg.f32 A, A; add.f32 D, C, A", -1),
        ("mul.f32 %r0, A, B; mul.f32 %r1, A, B; sub.f32 D, %r0, %r1", 1),
        ("mov.b64 %d0, {C, A}; mov.b64 %d1, {C, B}; mul.f32x2 %d0, %d0, %d1; mov.b64 {_, D}, %d0; sub.f32 D, D, C", 1),
        (
            "mul.f32 D, A, B; mov.b64 %d0, {C, D}; mov.b64 %d1, {C, C}; sub.f32x2 %d0, %d0, %d1; mov.b64 {_, D}, %d0",
            1,
        ),
        ("mul.rn.f32 %r0, A, B; sub.f32 D, %r0, C", 0),
        ("mul.f32 %r0, A, B; sub.rn.f32 D, %r0, C", 0),
        ("mul.ftz.f32 %r0, A, B; sub.f32 D, %r0, C", 0),
        ("mul.f32 %r0, A, A; or.b32 %r0, C, 0; sub.f32 D, %r0, C", 0),
        ("mov.b32 %r0, C; @!%lead bra ON; mul.f32 %r0, A, B; ON: sub.f32 D, %r0, C", 0),
        ("mov.b32 %r0, C; @%first mul.f32 %r0, A, B; sub.f32 D, %r0, C", 0),
    ],
)
def test_what_is_fused(code, sign):
    assert LOST.all()
    assert torch.equal(apply(code, torch.float32, A, B, C, fuse=True), sign * LOST)
    assert not apply(code, torch.float32, A, B, C, fuse=False).any()


def test_halves_are_fused_too():
    a, b = A.bfloat16(), B.bfloat16()
    pairs = [values.view(torch.int32) for values in (a, b, a * b)]
    result = apply("mul.bf16x2 D, A, B; sub.bf16x2 D, D, C", torch.int32, *pairs).view(torch.bfloat16)
    assert torch.equal(result, (a.float() * b.float() - (a * b).float()).bfloat16())
