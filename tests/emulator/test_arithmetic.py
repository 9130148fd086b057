"""Instructions against independent references, on seeded values and the awkward ones."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from emulator.handmade import always, apply, clean, element, launch, words
from fmhatune import emulator

COUNT = 512
AWKWARD = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-40,
    65504.0,
    65520.0,
    2.0**-25,
    3e-8,
    3.4e38,
    2.5,
    -1.5,
]


def floats(seed, spread=20, awkward=True):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(COUNT, generator=generator) * 2.0 ** torch.randint(
        -spread, spread + 1, (COUNT,), generator=generator
    )
    if awkward:  # Every pair of them meets in the first two seeds.
        edge = torch.tensor(AWKWARD)
        values[: len(edge) ** 2] = edge.repeat(len(edge)) if seed % 2 else edge.repeat_interleave(len(edge))
    return values


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def rounded(exact, mode, digits=24):
    step = Fraction(2) ** (math.floor(math.log2(abs(exact))) - digits + 1)
    return float({"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step)


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    ("name", "operands", "exact"),
    [
        ("add", "A, B", lambda a, b, c: a + b),
        ("sub", "A, B", lambda a, b, c: a - b),
        ("mul", "A, B", lambda a, b, c: a * b),
        ("fma", "A, B, C", lambda a, b, c: a * b + c),
    ],
)
def test_rounding_modes_single_and_packed(name, operands, exact, mode):
    inputs = [floats(seed, awkward=False) for seed in range(3)]
    rows = zip(*(values.tolist() for values in inputs), strict=True)
    expected = torch.tensor([rounded(exact(*map(Fraction, row)), mode) for row in rows])
    assert_same(apply(f"{name}.{mode}.f32 D, {operands}", torch.float32, *inputs), expected)
    packed = apply(f"{name}.{mode}.f32x2 D, {operands}", torch.int64, *(values.view(torch.int64) for values in inputs))
    assert_same(packed.view(torch.float32), expected)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_conversions_of_halves(name, dtype):
    a, b = floats(0), floats(1)
    packed = apply(f"cvt.rn.{name}x2.f32 D, A, B", torch.int32, a, b).view(dtype).view(-1, 2)
    assert_same(packed, torch.stack([b, a], 1).to(dtype))
    assert_same(apply(f"cvt.rn.relu.{name}.f32 D, A", dtype, a), a.to(dtype).relu())
    most = torch.finfo(dtype).max
    assert_same(apply(f"cvt.rn.satfinite.{name}.f32 D, A", dtype, a), a.to(dtype).clamp(-most, most))
    sample = torch.arange(-(1 << 15), 1 << 15, 65, dtype=torch.int16).view(dtype)
    assert_same(apply(f"cvt.f32.{name} D, A", torch.float32, sample), sample.float())
    modest = floats(2, spread=2, awkward=False)
    digits = 8 if name == "bf16" else 11
    expected = torch.tensor([rounded(Fraction(value), "rz", digits) for value in modest.tolist()], dtype=dtype)
    assert_same(apply(f"cvt.rz.{name}.f32 D, A", dtype, modest), expected)


@pytest.mark.parametrize(("name", "dtype", "digits"), [("bf16", torch.bfloat16, 8), ("f16", torch.float16, 11)])
def test_packed_half_arithmetic(name, dtype, digits):
    a, b, c = ((floats(seed, 0, awkward=False).abs() + 0.5).to(dtype) for seed in range(3))
    pairs = [values.view(torch.int32) for values in (a, b, c)]
    assert_same(apply(f"mul.rn.{name}x2 D, A, B", torch.int32, *pairs).view(dtype), a * b)
    assert_same(apply(f"max.{name}x2 D, A, B", torch.int32, *pairs).view(dtype), a.maximum(b))
    rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    expected = [rounded(Fraction(x) * Fraction(y) + Fraction(z), "rn", digits) for x, y, z in rows]
    assert apply(f"fma.rn.{name}x2 D, A, B, C", torch.int32, *pairs).view(dtype).tolist() == expected


def test_exp2_is_within_two_units_in_the_last_place_and_flushes_on_request():
    x = torch.cat([torch.linspace(-126, 127.9, COUNT), torch.linspace(-1, 1, COUNT)])
    torch.testing.assert_close(
        apply("ex2.approx.f32 D, A", torch.float32, x).double(), x.double().exp2(), rtol=2**-22, atol=0
    )
    edges = torch.tensor([-math.inf, -130, 0, 128, math.inf, math.nan])
    assert_same(apply("ex2.approx.f32 D, A", torch.float32, edges), edges.exp2())
    assert apply("ex2.approx.ftz.f32 D, A", torch.float32, edges)[1] == 0


def test_extrema_and_comparisons_with_nans_and_zeros():
    a, b, c = floats(0), floats(1), floats(2, awkward=False)
    assert_same(apply("max.f32 D, A, B, C", torch.float32, a, b, c), a.fmax(b).fmax(c))
    assert_same(apply("min.f32 D, A, B", torch.float32, a, b), a.fmin(b))
    assert_same(apply("max.NaN.f32 D, A, B", torch.float32, a, b), a.maximum(b))
    zeros = torch.tensor([0.0, -0.0])
    assert apply("max.f32 D, A, B", torch.float32, zeros, -zeros).signbit().tolist() == [False, False]
    assert apply("min.f32 D, A, B", torch.float32, zeros, -zeros).signbit().tolist() == [True, True]
    unordered = a.isnan() | b.isnan()
    tests = {"lt": a < b, "le": a <= b, "eq": a == b, "ge": a >= b, "gt": a > b, "ne": (a != b) & ~unordered}
    tests |= {f"{name}u": holds | unordered for name, holds in tests.items()} | {"nan": unordered, "num": ~unordered}
    for name, holds in tests.items():
        assert_same(apply(f"setp.{name}.f32 %p0, A, B; selp.u32 D, 1, 0, %p0", torch.int32, a, b), holds.int())


def test_conversions_between_floats_and_integers():
    a = floats(0, spread=34)
    for mode, whole in {"rni": torch.round, "rzi": torch.trunc, "rmi": torch.floor, "rpi": torch.ceil}.items():
        expected = whole(a).double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()
        assert_same(apply(f"cvt.{mode}.s32.f32 D, A", torch.int32, a), expected)
        assert_same(apply(f"cvt.{mode}.f32.f32 D, A", torch.float32, a), whole(a))
    bits = a.view(torch.int32)
    assert_same(apply("cvt.rn.f32.s32 D, A", torch.float32, bits), bits.float())
    assert_same(apply("cvt.s32.s8 D, A", torch.int32, bits), bits.to(torch.int8).int())
    assert_same(apply("cvt.sat.u16.s32 D, A", torch.int32, bits >> 14), (bits >> 14).clamp(0, 65535))


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_FORMS = {
    "add.{} D, A, B": lambda a, b, n: a + b,
    "sub.{} D, A, B": lambda a, b, n: a - b,
    "mul.lo.{} D, A, B": lambda a, b, n: a * b,
    "mul.hi.{} D, A, B": lambda a, b, n: a * b >> n,
    "mad.lo.{} D, A, B, -3": lambda a, b, n: a * b - 3,
    "min.{} D, A, B": lambda a, b, n: min(a, b),
    "max.{} D, A, B": lambda a, b, n: max(a, b),
    "div.{} D, A, B": lambda a, b, n: quotient(a, b),
    "rem.{} D, A, B": lambda a, b, n: a - quotient(a, b) * b,
    "shr.{} D, A, 5": lambda a, b, n: a >> 5,
    "shr.{} D, A, 70": lambda a, b, n: a >> 70,
    "setp.lt.{0} %p0, A, B; setp.ne.xor.{0} %p0, A, 1, !%p0; selp.{0} D, A, B, %p0": lambda a, b, n: (
        a if (a != 1) ^ (a >= b) else b
    ),
}


@pytest.mark.parametrize("name", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(name):
    bits, chance = int(name[1:]), random.Random(0)
    low = -(1 << bits - 1) if name[0] == "s" else 0
    edges = [low or 2, low + (1 << bits) - 1, 1, -1 if low else 3]
    pairs = [(a, b) for a in edges for b in edges]
    pairs += [
        (chance.getrandbits(bits) + low, (chance.getrandbits(bits) + low >> chance.randrange(bits)) or 1)
        for _ in range(200)
    ]

    def tensor(values):
        return torch.from_numpy(np.array([value % (1 << bits) for value in values], f"uint{bits}").view(f"int{bits}"))

    a, b = map(tensor, zip(*pairs, strict=True))
    for form, reference in INTEGER_FORMS.items():
        assert torch.equal(apply(form.format(name), a.dtype, a, b), tensor(reference(*pair, bits) for pair in pairs)), (
            form
        )


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("prmt.b32 D, A, 0x11223344, 0x7b40", 0x11FF44EF),
        ("lop3.b32 D, A, 0xffff, 0xff0000, 0xea", 0xFFCDEF),
        ("shf.l.wrap.b32 D, A, 0x12345678, 40", 0x34567889),
        ("shf.r.clamp.b32 D, A, 0x12345678, 40", 0x12345678),
        ("bfe.u32 D, A, 8, 8", 0xCD),
        ("bfe.s32 D, A, 8, 8", 0xFFFFFFCD),
        ("bfi.b32 D, 0x5, A, 4, 8", 0x89ABC05F),
        ("bmsk.clamp.b32 D, 4, 40", 0xFFFFFFF0),
        ("popc.b32 D, A", 20),
        ("clz.b32 D, 0x100", 23),
        ("bfind.s32 D, A", 30),
        ("brev.b32 D, A", 0xF7B3D591),
        ("shl.b32 D, A, 32", 0),
        ("min.relu.s32 D, A, 5", 0),
        ("mul.wide.s16 D, -2, 3", 0xFFFFFFFA),
        ("mov.b32 {%h0, %h1}, A; mov.b32 D, {%h1, %h0}", 0xCDEF89AB),
        ("ld.global.s8 D, [%a]", 0xFFFFFFEF),
        (
            ".local .align 4 .b8 depot[8]; st.local.b32 [depot+4], A; cvta.local.u64 %d0, depot; ld.u16 D, [%d0+6]",
            0x89AB,
        ),
    ],
)
def test_bit_instructions(instruction, expected):
    a = torch.tensor([0x89ABCDEF], dtype=torch.uint32)
    assert apply(instruction, torch.uint32, a).item() == expected


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.bfly.b32 D, A, 5, 31, -1", lambda lane: lane ^ 5),
        ("shfl.sync.up.b32 D, A, 3, 0, -1", lambda lane: lane - 3 if lane >= 3 else lane),
        ("shfl.sync.down.b32 D, A, 2, 0x181f, -1", lambda lane: lane + 2 if lane % 8 < 6 else lane),
        ("shfl.sync.idx.b32 D, A, 1, 0x1c1f, -1", lambda lane: lane // 4 * 4 + 1),
        ("setp.lt.u32 %p0, A, 5; vote.sync.ballot.b32 D, %p0, -1", lambda lane: 31),
        ("vote.sync.any.pred %p0, %first, -1; selp.u32 D, 1, 0, %p0", lambda lane: 1),
        ("vote.sync.all.pred %p0, !%first, -1; selp.u32 D, 1, 0, %p0", lambda lane: 0),
        ("elect.sync _|%p0, -1; vote.sync.ballot.b32 D, %p0, -1; popc.b32 D, D", lambda lane: 1),
        ("redux.sync.add.u32 D, A, -1", lambda lane: 496),
        ("sub.s32 A, A, 9; redux.sync.min.s32 D, A, -1", lambda lane: -9),
        ("bar.red.popc.u32 D, 0, !%first", lambda lane: 31),
        # A loop that each lane leaves in its own time.
        (
            "mov.b32 D, 0; L: add.u32 D, D, 2; sub.s32 A, A, 1; setp.ge.s32 %p0, A, 0; @%p0 bra L",
            lambda lane: 2 * lane + 2,
        ),
        # One lane's detour lies after the place where the lanes meet again.
        (
            "@%first bra COLD; BACK: shfl.sync.idx.b32 D, A, 0, 31, -1; bra END; COLD: mov.b32 A, 77; bra BACK; END:",
            lambda lane: 77,
        ),
        ("mov.b32 D, 1; { .reg .b32 D; mov.b32 D, 2; }", lambda lane: 1),
    ],
)
def test_lanes_exchange_and_diverge(instruction, expected):
    assert apply(instruction, torch.int32, torch.arange(32, dtype=torch.int32)).tolist() == list(
        map(expected, range(32))
    )


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_mixed_precision_widens_all_but_the_last_operand(name, dtype):
    a, b, c = (floats(seed, 3, awkward=False) for seed in range(3))
    a, b = a.to(dtype), b.to(dtype)
    assert_same(apply(f"fma.rn.f32.{name} D, A, B, C", torch.float32, a, b, c), a.float() * b.float() + c)
    assert_same(apply(f"add.f32.{name} D, A, B", torch.float32, a, c), a.float() + c)
    assert_same(apply(f"sub.rn.f32.{name} D, A, B", torch.float32, a, c), a.float() - c)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_conversions_of_8_bit_floats(name, dtype):
    every = torch.arange(256, dtype=torch.uint8)
    for wide_name, wide in (("f16", torch.float16), ("bf16", torch.bfloat16)):
        widened = apply(f"cvt.rn.{wide_name}x2.{name}x2 D, A", torch.int32, every.view(torch.int16))
        assert_same(widened.view(wide), every.view(dtype).to(wide))
    most = torch.finfo(dtype).max
    high, low = floats(0, spread=16), floats(1, spread=16).half().float()  # Halves fall on ties.
    pairs = torch.stack([low, high], 1)
    narrowed = apply(f"cvt.rn.satfinite.{name}x2.f32 D, A, B", torch.int16, high, low)
    assert_same(narrowed.view(dtype).float(), pairs.clamp(-most, most).to(dtype).float().flatten())
    narrowed = apply(f"cvt.rn.satfinite.relu.{name}x2.f16x2 D, A", torch.int16, pairs.half().view(torch.int32))
    assert_same(narrowed.view(dtype).float(), pairs.half().clamp(0, most).to(dtype).float().flatten())


@pytest.mark.parametrize("operation", ["min", "max"])
def test_a_warp_reduces_floats(operation):
    values = floats(0, awkward=False).view(-1, 32)
    values[1, 5], values[2], values[3], values[3, 9] = math.nan, math.nan, 0.0, -0.0
    reduce = getattr(np, f"f{operation}").reduce

    def emulated(modifiers):
        return apply(f"redux.sync.{operation}{modifiers}.f32 D, A, -1", torch.float32, values.flatten()).view(-1, 32)

    assert_same(emulated(""), torch.from_numpy(reduce(values.numpy(), 1, keepdims=True)).expand(-1, 32))
    assert emulated("")[3, 0].signbit() == (operation == "min")
    assert_same(emulated(".abs.NaN")[:, 31], getattr(values.abs(), f"a{operation}")(1))


def test_an_indexed_branch_sends_each_lane_to_its_label():
    cases = """TABLE: .branchtargets CASE<2>, OTHER; brx.idx A, TABLE;
        CASE0: mov.u32 D, 10; bra END; CASE1: mov.u32 D, 11; bra END; OTHER: mov.u32 D, 12;
        END: shfl.sync.bfly.b32 D, D, 1, 31, -1"""
    indices = torch.arange(64, dtype=torch.int32) % 3
    assert torch.equal(apply(cases, torch.int32, indices), indices.view(-1, 2).flip(1).flatten() + 10)
    table = "TABLE: .branchtargets A, B; brx.idx{} %r0, TABLE; A: ret; B: ret;"
    assert "index 2 into 2 labels" in always("bounds", "mov.u32 %r0, %t;" + table.format(""))
    always("divergence", "and.b32 %r0, %t, 1;" + table.format(".uni"))
    always("uninitialized", table.format(""))


def test_asynchronous_stores_and_reductions_reach_global_memory():
    x = words(2)
    body = "st.async.release.gpu.global.b32 [%x], 7; red.async.release.gpu.global.add.s32 [%x+4], 2;"
    assert (emulator.run(launch(body, x=x)).findings, x.tolist()) == ([], [7, 64])


def test_atomics_on_vectors_and_halves():
    singles, halves, before = torch.zeros(4), torch.zeros(2, dtype=torch.bfloat16), words(32)
    body = f"""createpolicy.fractional.L2::evict_last.b64 %d0, 1.0;
        red.global.add.L2::cache_hint.v4.f32 [%singles], {{1.0, 2.0, 3.0, 4.0}}, %d0;
        mov.b32 %r1, 0x40003f80; atom.global.add.noftz.bf16x2 %r0, [%halves], %r1;
        {element("before", 4)} st.global.b32 [%d7], %r0;"""
    assert emulator.run(launch(body, singles=singles, halves=halves, before=before)).findings == []
    assert (singles.tolist(), halves.tolist()) == ([32, 64, 96, 128], [32, 64])
    assert sorted(before.view(torch.bfloat16).view(32, 2).tolist()) == [[n, 2 * n] for n in range(32)]


def test_atomics_hand_out_each_ticket_once_across_ctas():
    counter, tickets = words(2), words(192)
    body = f"""atom.global.add.u32 %r0, [%counter], 1; red.relaxed.gpu.global.max.s32 [%counter+4], %r0;
        {element("tickets", 4, "%r0")} atom.global.add.u32 %r0, [%d7], 1; griddepcontrol.wait;"""
    assert emulator.run(launch(body, threads=64, blocks=3, counter=counter, tickets=tickets)).findings == []
    assert (counter.tolist(), tickets.tolist()) == ([192, 191], [1] * 192)


def test_exited_warps_do_not_hold_up_a_barrier_for_all():
    clean("@%lead ret; bar.sync 0; barrier.cluster.arrive; barrier.cluster.wait;", threads=96, cluster=2)


def test_work_is_counted_for_the_warp_that_does_it():
    def counted(body):
        return emulator.run(launch(body, threads=64, blocks=2, smem=8192, x=words(64))).counts

    before = counted("")
    after = counted(f"""@%lead ex2.approx.f32 %r0, %t; @%first rcp.approx.f32 %r0, %t; {element("x", 4)}
        @!%lead ld.global.b32 %r0, [%d7]; st.shared.b32 [%mine], 0; bar.sync 0;
        mad.lo.u32 %r1, %t, 64, %s; @%lead ld.shared.b32 %r0, [%r1]; @!%lead ld.shared.b32 %r0, [%s];""")
    assert after.exp.tolist() == [[32, 0]] * 2 and after.special.tolist() == [[1, 0]] * 2
    assert (after.arithmetic - before.arithmetic).tolist() == [[64, 64]] * 2
    assert (after.instructions - before.instructions).tolist() == [[9, 9]] * 2
    assert after.global_bytes.tolist() == [[0, 128]] * 2 and after.shared_bytes.tolist() == [[256, 256]] * 2
    assert after.bank_conflicts.tolist() == [[15, 0]] * 2  # 32 words in two banks, against one word for all.
