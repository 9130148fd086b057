"""Both generations of tensor core, on operands laid out from the manual's table of canonical layouts."""

import pytest
import torch

from emulator.handmade import always, clean, element, launch, registers, swizzled, wait
from fmhatune import emulator

OPERAND_BYTES, LEADING, STRIDE = 16384, 2048, 1024
BARRIER, SLOT = f"%s+{2 * OPERAND_BYTES}", f"%s+{2 * OPERAND_BYTES + 8}"
SMEM = 2 * OPERAND_BYTES + 16
SYNC = (
    "tcgen05.fence::before_thread_sync; barrier.cluster.arrive; barrier.cluster.wait; tcgen05.fence::after_thread_sync;"
)
# Each CTA copies its own image into shared memory.
FILL = f"""mul.lo.u32 %r150, %t, 16; mad.wide.u32 %d6, %rank, {2 * OPERAND_BYTES}, %image;
    COPY: mad.wide.u32 %d7, %r150, 1, %d6; ld.global.v4.b32 {registers(0, 4)}, [%d7]; add.u32 %r151, %s, %r150;
    st.shared.v4.b32 [%r151], {registers(0, 4)}; add.u32 %r150, %r150, 2048;
    setp.lt.u32 %p0, %r150, {2 * OPERAND_BYTES}; @%p0 bra COPY; fence.proxy.async; bar.sync 0;"""


def small_integers(rows, seed, dtype):
    return torch.randint(-8, 9, (rows, 16), generator=torch.Generator().manual_seed(seed)).to(dtype)


def offsets_of(width, transposed):
    """The leading and stride offsets, spaced so that 128 rows do not overlap."""
    return (LEADING, STRIDE) if transposed and width else (128, STRIDE)


def image(matrix, width, transposed):
    row, k = torch.meshgrid(torch.arange(len(matrix)), torch.arange(16), indexing="ij")
    leading, stride = offsets_of(width, transposed)
    if not width:
        within = row % 8 * 2 + k % 8 * 16 if transposed else row % 8 * 16 + k % 8 * 2
        offsets = within + row // 8 * stride + k // 8 * leading
    elif transposed:
        offsets = row * 2 % width + row * 2 // width * leading + k % 8 * width + k // 8 * stride
    else:
        offsets = row % 8 * width + row // 8 * stride + k * 2
    laid_out = torch.full((OPERAND_BYTES // 2,), torch.nan, dtype=matrix.dtype)
    laid_out[swizzled(offsets, width) // 2] = matrix
    return laid_out


def descriptor(operand, width, transposed, hopper):
    leading, stride = offsets_of(width, transposed)
    mode = [0, 128, 64, 32].index(width) << 62
    return (1024 + operand * OPERAND_BYTES) // 16 | leading // 16 << 16 | stride // 16 << 32 | mode | (not hopper) << 46


def store_registers(count, index="%t"):
    return element("out", 4 * count, index) + " ".join(f"st.global.b32 [%d7+{4 * n}], %r{n};" for n in range(count))


@pytest.mark.parametrize("width", [0, 32, 64, 128])
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_wgmma_with_every_layout(width, transposed, name, dtype):
    a, b, c, out = (
        small_integers(64, 0, dtype),
        small_integers(72, 1, dtype),
        small_integers(64, 2, dtype),
        torch.zeros(128, 36),
    )
    a_from, b_from = (descriptor(operand, width, transposed, hopper=True) for operand in range(2))
    # By warp, row of eight, pair of steps, half of the steps, half of the rows.
    fragments = c.view(4, 2, 8, 2, 4, 2).permute(0, 2, 4, 3, 1, 5).contiguous()
    product = f"wgmma.mma_async.sync.aligned.m64n72k16.f32.{name}.{name} {registers(0, 36)}"
    body = f"""{FILL} {element("fragments", 16)} ld.global.v4.b32 {registers(40, 4)}, [%d7]; wgmma.fence.sync.aligned;
        {product}, {a_from}, {b_from}, 0, 1, 1, {transposed}, {transposed};
        {product}, {registers(40, 4)}, {b_from}, 1, -1, 1, {transposed};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {store_registers(36)}"""
    images = torch.cat([image(a, width, transposed), image(b, width, transposed)])
    clean(body, threads=128, smem=SMEM, image=images, fragments=fragments, out=out)
    result = out.view(4, 8, 4, 9, 2, 2).permute(0, 4, 1, 3, 2, 5).reshape(64, 72)
    assert torch.equal(result, (a - c).float() @ b.float().T)


def tensor_kernel(ctas, m, n, width=128, transposed=0, a_operand=None, before=""):
    """Multiplies twice into columns 0 on, then writes 32 columns of each lane out."""
    group, a_from, b_from = (
        f"cta_group::{ctas}",
        *(descriptor(operand, width, transposed, hopper=False) for operand in range(2)),
    )
    instruction = (
        1 << 4
        | 1 << 7
        | 1 << 10
        | (transposed and not a_operand) << 15
        | transposed << 16
        | n // 8 << 17
        | m // 16 << 24
    )
    product = f"@%p1 tcgen05.mma.{group}.kind::f16 [%r140], {a_operand or a_from}, {b_from}, {instruction}"
    zeros = "{" + ", ".join(["0"] * 32) + "}"
    return f"""{FILL} @%first mbarrier.init.shared.b64 [{BARRIER}], 1;
        @%lead tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [{SLOT}], 64; bar.sync 0;
        ld.shared.b32 %r140, [{SLOT}]; mad.lo.u32 %r141, %warp, 0x200000, %r140; mad.lo.u32 %r142, %rank, 128, %t;
        tcgen05.st.sync.aligned.32x32b.x32.b32 [%r141], {zeros}; {before} tcgen05.wait::st.sync.aligned; {SYNC}
        setp.eq.u32 %p1, %r142, 0; {product}, 0; {product}, 1;
        @%p1 tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64
            [{BARRIER}], {2**ctas - 1};
        {wait(BARRIER)} tcgen05.fence::after_thread_sync;
        tcgen05.ld.sync.aligned.32x32b.x32.b32 {registers(0, 32)}, [%r141]; tcgen05.wait::ld.sync.aligned;
        {store_registers(32, "%r142")} {SYNC} @%lead tcgen05.dealloc.{group}.sync.aligned.b32 %r140, 64;"""


def operands(ctas, m, n, width=128, transposed=0):
    a, b = small_integers(m, 0, torch.bfloat16), small_integers(n, 1, torch.bfloat16)
    images = [
        image(part, width, transposed) for pair in zip(a.chunk(ctas), b.chunk(ctas), strict=True) for part in pair
    ]
    options = {
        "threads": 128,
        "cluster": ctas,
        "smem": SMEM,
        "image": torch.cat(images),
        "out": torch.ones(ctas * 128, 32),
    }
    return a, 2 * a.float() @ b.float().T, options


@pytest.mark.parametrize("width", [0, 32, 64, 128])
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("ctas", [1, 2])
def test_tcgen05_mma_with_every_layout(width, transposed, ctas):
    _, expected, options = operands(ctas, 128 * ctas, 32, width, transposed)
    clean(tensor_kernel(ctas, 128 * ctas, 32, width, transposed), strict=True, **options)
    assert torch.equal(options["out"], expected)


@pytest.mark.parametrize("ctas", [1, 2])
def test_tcgen05_mma_reads_a_from_tensor_memory(ctas):
    a, expected, options = operands(ctas, 128 * ctas, 32)
    store = f"""{element("a", 32, "%r142")} ld.global.v8.b32 {registers(0, 8)}, [%d7];
        tcgen05.st.sync.aligned.32x32b.x8.b32 [%r141+40], {registers(0, 8)};"""
    clean(tensor_kernel(ctas, 128 * ctas, 32, a_operand="[%r140+40]", before=store), a=a, **options)
    assert torch.equal(options["out"], expected)
    always("uninitialized", tensor_kernel(ctas, 128 * ctas, 32, a_operand="[%r140+48]", before=store), a=a, **options)


def test_64_rows_take_half_of_each_warps_lanes():
    _, expected, options = operands(1, 64, 32)
    clean(tensor_kernel(1, 64, 32), **options)
    lanes = options["out"].view(4, 2, 16, 32)
    assert torch.equal(lanes[:, 0].reshape(64, 32), expected) and not lanes[:, 1].any()


def test_64_rows_in_a_pair_fold_their_columns():
    _, expected, options = operands(2, 128, 64)
    clean(tensor_kernel(2, 128, 64), **options)
    assert torch.equal(options["out"].view(2, 2, 64, 32).transpose(1, 2).reshape(128, 64), expected)


def test_faults_of_tcgen05_mma():
    _, _, options = operands(1, 128, 32)
    body = tensor_kernel(1, 128, 32)
    always(
        "race",
        body.replace(wait(BARRIER), "", 1).replace("@%lead tcgen05.dealloc", wait(BARRIER) + "@%lead tcgen05.dealloc"),
        **options,
    )
    assert "no fence.proxy.async" in always("race", body.replace("fence.proxy.async;", ""), **options)
    always("bounds", tensor_kernel(1, 128, 72), **options)
    always("invalid", tensor_kernel(1, 96, 32), **options)


def test_products_are_counted():
    _, _, options = operands(1, 128, 32)
    counts = emulator.run(launch(tensor_kernel(1, 128, 32), **options)).counts
    assert counts.mma_flops.tolist() == [[2 * (2 * 128 * 32 * 16), 0, 0, 0]]
    assert counts.shared_bytes[0, 0] - counts.shared_bytes[0, 1] == 2 * (128 + 32) * 16 * 2
    assert counts.tensor_bytes.tolist() == [[2 * 32 * 128] * 4]


@pytest.mark.parametrize(
    ("shape", "split", "count", "place"),
    [
        ("16x64b.x2", "", 2, lambda t, r: (t // 4 + 8 * (t % 2), t // 2 % 2 + 2 * r)),
        ("16x128b.x2", "", 4, lambda t, r: (t // 4 + 8 * (r % 2), t % 4 + 4 * (r // 2))),
        ("16x256b.x1", "", 4, lambda t, r: (t // 4 + 8 * (r // 2), 2 * (t % 4) + r % 2)),
        ("16x32bx2.x2", ", 5", 2, lambda t, r: (t % 16, r + 5 * (t // 16))),
    ],
)
def test_loads_of_16_lanes(shape, split, count, place):
    out = torch.zeros(32, count, dtype=torch.int32)
    body = f"""tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s], 32; ld.shared.b32 %r140, [%s];
        {" ".join(f"mad.lo.u32 %r{n}, %t, 100, {n};" for n in range(8))}
        tcgen05.st.sync.aligned.32x32b.x8.b32 [%r140], {registers(0, 8)}; tcgen05.wait::st.sync.aligned;
        tcgen05.ld.sync.aligned.{shape}.b32 {registers(0, count)}, [%r140+0x100000]{split}; {store_registers(count)}
        tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r140, 32;"""
    clean(body, out=out)
    assert [[divmod(word - 1600, 100) for word in row] for row in out.tolist()] == [
        [place(t, r) for r in range(count)] for t in range(32)
    ]
