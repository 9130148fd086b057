"""What copies put where."""

from dataclasses import replace

import pytest
import torch

from emulator.handmade import always, clean, element, launch, registers, swizzled, tensor_map, wait, words
from fmhatune import emulator

CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
BULK_LOAD = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
FINISH_STORES = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def numbered(*shape):
    return torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.int16).view(shape)


def expecting(size):
    return f"""@%first mbarrier.init.shared.b64 [%s+2048], 1; {CLUSTER_SYNC}
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], {size};"""


# Each thread copies one word of shared memory out.
DUMP = f"""{wait("%s+2048")} mad.lo.u32 %r1, %rank, %ntid.x, %t; {element("out", 4, "%r1")}
    ld.shared.b32 %r0, [%mine]; st.global.b32 [%d7], %r0; {CLUSTER_SYNC}"""


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize(("row", "column"), [(2, 8), (-3, -8), (12, 64)])
def test_a_box_is_swizzled_and_zero_outside_the_tensor(swizzle, row, column):
    width = (swizzle or 48) // 2
    source, out = numbered(20, 72)[:, :70], torch.zeros(16 * width, dtype=torch.int16)
    body = f"{expecting(32 * width)} @%first {LOAD} [%s], [%map, {{{column}, {row}}}], [%s+2048]; {DUMP}"
    clean(
        body,
        threads=8 * width,
        smem=2056,
        maps={"map": tensor_map(source, (16, width), swizzle)},
        source=source,
        out=out,
    )
    padded = torch.nn.functional.pad(source, (100,) * 4)
    box = padded[100 + row : 116 + row, 100 + column : 100 + column + width]
    assert torch.equal(out[swizzled(2 * torch.arange(len(out)), swizzle) // 2], box.flatten())


def test_a_store_writes_only_inside_the_tensor():
    source, whole = numbered(8, 64), torch.zeros(3, 12, 72, dtype=torch.int16)
    target = whole[:, :10, :44]
    body = f"""{expecting(1024)} @%first {LOAD} [%s], [%from, {{0, 0}}], [%s+2048]; {wait("%s+2048")}
        cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group [%to, {{8, 5, 1}}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    maps = {"from": tensor_map(source, (8, 64), 128), "to": tensor_map(target, (1, 8, 64), 128)}
    clean(body, smem=2056, maps=maps, source=source, target=target)
    expected = torch.zeros_like(whole)
    expected[1, 5:10, 8:44] = source[:5, :36]
    assert torch.equal(whole, expected)


def test_each_cta_of_a_cluster_multicasts_its_half():
    source, out = numbered(16, 8), torch.zeros(2, 16, 8, dtype=torch.int16)
    body = f"""{expecting(256)} mad.lo.u32 %r2, %rank, 128, %s; mul.lo.u32 %r3, %rank, 8;
        @%first {LOAD}.multicast::cluster [%r2], [%map, {{0, %r3}}], [%s+2048], MASK; {DUMP}"""
    options = {"threads": 64, "cluster": 2, "smem": 2056, "maps": {"map": tensor_map(source, (8, 8))}}
    clean(body.replace("MASK", "3"), source=source, out=out, **options)
    assert torch.equal(out, source.expand(2, 16, 8))
    always("deadlock", body.replace("MASK", "1"), source=source, out=out, **options)
    always("bounds", body.replace("MASK", "7"), source=source, out=out, **options)


@pytest.mark.parametrize(
    ("kind", "place", "rows"), [("misaligned", "%s+64", 8), ("bounds", "%s+2048", 8), ("bounds", "%s", 4)]
)
def test_a_box_must_fit_shared_memory_and_its_map_the_buffer(kind, place, rows):
    source = numbered(8, 8)
    body = f"{expecting(128)} @%first {LOAD} [{place}], [%map, {{0, 0}}], [%s+2048]; {wait('%s+2048')}"
    always(kind, body, smem=2056, maps={"map": tensor_map(source, (8, 8))}, source=source[:rows])


def test_the_seed_decides_when_a_copy_lands():
    def landed_at_once(seed):
        source, out = numbered(8, 8), words(1)
        body = f"""{expecting(128)} @%first {LOAD} [%s], [%map, {{0, 0}}], [%s+2048];
            mbarrier.test_wait.parity.shared.b64 %p0, [%s+2048], 0; @%p0 st.global.b32 [%out], 1; {wait("%s+2048")}"""
        emulator.run(launch(body, smem=2056, maps={"map": tensor_map(source, (8, 8))}, source=source, out=out), seed)
        return out.item()

    assert [{landed_at_once(seed) for seed in range(first, 60, 3)} for first in range(3)] == [{0, 1}, {0}, {1}]


def test_small_copies_fill_with_zeros_and_need_their_wait():
    source, out = numbered(32, 8), torch.ones(32, 8, dtype=torch.int16)
    body = f"""mad.lo.u32 %r9, %t, 16, %s; {element("source", 16)} cp.async.cg.shared.global [%r9], [%d7], 16, 12;
        cp.async.commit_group; cp.async.wait_group GROUPS;
        ld.shared.v4.b32 {registers(0, 4)}, [%r9]; {element("out", 16)} st.global.v4.b32 [%d7], {registers(0, 4)};"""
    always("race", body.replace("GROUPS", "1"), source=source, out=out.clone())
    clean(body.replace("GROUPS", "0"), source=source, out=out)
    assert torch.equal(out, torch.nn.functional.pad(source[:, :6], (0, 2)))
    for count, increments in ((32, ".noinc"), (1, "")):
        signal = f"cp.async.mbarrier.arrive{increments}.shared.b64 [%s+512];"
        signal += "" if increments else "@%first mbarrier.arrive.shared.b64 _, [%s+512];"
        start = f"@%first mbarrier.init.shared.b64 [%s+512], {count};"
        clean(start + body.replace("cp.async.wait_group GROUPS;", signal + wait("%s+512")), source=source, out=out)


def test_a_cp_async_of_no_bytes_fills_with_zeros_from_any_address():
    out = torch.ones(32, dtype=torch.int32)
    body = f"""mov.u64 %d0, 3; cp.async.ca.shared.global [%mine], [%d0], 4, SIZE; cp.async.wait_all;
        ld.shared.b32 %r0, [%mine]; {element("out", 4)} st.global.b32 [%d7], %r0;"""
    clean(body.replace("SIZE", "0"), out=out)
    assert not out.any()
    always("misaligned", body.replace("SIZE", "4"), out=out)


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_ldmatrix_and_stmatrix(transposed):
    source = numbered(4, 8, 8)
    fragments, back, four = torch.zeros(32, 4, 2, dtype=torch.int16), torch.zeros_like(source), registers(0, 4)
    body = f"""mad.lo.u32 %r9, %t, 16, %s; {element("source", 16)} ld.global.v4.b32 {four}, [%d7];
        st.shared.v4.b32 [%r9], {four}; ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 {four}, [%r9];
        {element("fragments", 16)} st.global.v4.b32 [%d7], {four};
        stmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 [%r9+512], {four};
        ld.shared.v4.b32 {four}, [%r9+512]; {element("back", 16)} st.global.v4.b32 [%d7], {four};"""
    clean(body, source=source, fragments=fragments, back=back)
    matrices = source.transpose(1, 2) if transposed else source
    assert torch.equal(fragments, matrices.reshape(4, 32, 2).transpose(0, 1))
    assert torch.equal(back, source)


@pytest.mark.parametrize(
    ("operation", "dtype", "combine"),
    [
        ("add.f32", torch.float32, torch.add),
        ("add.noftz.bf16", torch.bfloat16, torch.add),
        ("max.f16", torch.float16, torch.maximum),
        ("min.s32", torch.int32, torch.minimum),
        ("xor.b64", torch.int64, torch.bitwise_xor),
    ],
)
def test_each_lane_of_a_bulk_reduction_combines_with_global_memory(operation, dtype, combine):
    generator = torch.Generator().manual_seed(0)
    source, total = (100 * torch.randn(2, 128 // dtype.itemsize, generator=generator)).to(dtype)
    expected = combine(combine(combine(total, source), source), source)
    body = f"""{expecting(128)} @%first {BULK_LOAD} [%s], [%source], 128, [%s+2048]; {wait("%s+2048")}
        cp.reduce.async.bulk.global.shared::cta.bulk_group.{operation} [%total], [%s], 128; {FINISH_STORES}"""
    assert emulator.run(launch(body, threads=3, smem=2056, source=source, total=total)).findings == []
    assert torch.equal(total, expected)


def test_a_tensor_reduction_takes_its_type_from_the_map():
    source, whole = numbered(8, 64).bfloat16(), torch.ones(10, 48, dtype=torch.bfloat16)
    body = f"""{expecting(1024)} {LOAD} [%s], [%from, {{0, 0}}], [%s+2048]; {wait("%s+2048")}
        cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group [%to, {{8, 5}}], [%s]; {FINISH_STORES}"""
    maps = {"from": tensor_map(source, (8, 64), 128), "to": tensor_map(whole, (8, 64), 128)}
    options = {"threads": 1, "smem": 2056, "maps": maps, "source": source, "whole": whole}
    expected = whole.clone()
    expected[5:, 8:] += source[:5, :40]
    assert emulator.run(launch(body, **options)).findings == []
    assert torch.equal(whole, expected)
    always("invalid", body.replace(".add.", ".xor."), **options)


# Each CTA fills shared bytes 0 to 127 with 1s and the next 128 with its threads' numbers. %r3 is its peer's byte 0.
PAIR = f"""mad.lo.u32 %r4, %rank, 32, %t; st.shared.b32 [%mine], 1; st.shared.b32 [%mine+128], %r4; fence.proxy.async;
    {expecting(128)} xor.b32 %r2, %rank, 1; mapa.shared::cluster.u32 %r3, %s, %r2; mad.lo.u32 %r5, %t, 4, %r3;"""
TO_PEER = "async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes{} [%r3], [%s+128], 128, [%r3+2048];"


@pytest.mark.parametrize(
    ("send", "added"),
    [
        ("@%first cp." + TO_PEER.format(""), 0),
        ("@%first cp.reduce." + TO_PEER.format(".add.u32"), 1),
        ("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r5], %r4, [%r3+2048];", 0),
        ("red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32 [%r5], %r4, [%r3+2048];", 1),
    ],
)
def test_the_ctas_of_a_cluster_write_to_each_other(send, added):
    options = {"cluster": 2, "smem": 2056, "out": words(2, 32)}
    clean(PAIR + send + DUMP, strict=True, **options)
    assert torch.equal(options["out"], torch.arange(64).view(2, 32).flip(0) + added)
    always("race", PAIR + send + "ld.shared.b32 %r0, [%mine];" + DUMP, **options)
    always("invalid", PAIR + send.replace("%r3+2048", "%s+2048") + DUMP, **options)


def test_the_source_of_a_copy_between_ctas_is_busy_until_the_peer_has_it():
    send, reuse = "@%first cp." + TO_PEER.format(""), "st.shared.b32 [%mine+128], 0;"
    options = {"cluster": 2, "smem": 2056, "out": words(2, 32)}
    clean(PAIR + send + DUMP + reuse, **options)
    always("race", PAIR + send + wait("%s+2048") + reuse + DUMP, **options)


@pytest.mark.parametrize("space", ["global", "shared::cta"])
def test_a_kernel_builds_a_tensor_map_and_fences_it(space):
    source, out = numbered(20, 72)[:, :70], torch.zeros(16 * 32, dtype=torch.int16)
    place = "[%scratch]" if space == "global" else "[%s+1024]"
    fields = {
        "global_address": ["%source"],
        "rank": ["1"],
        "global_dim": ["0, 70", "1, 20"],
        "global_stride": ["0, 144"],
        "box_dim": ["0, 32", "1, 16"],
        "element_stride": ["0, 1", "1, 1"],
        **{"elemtype": ["1"], "swizzle_mode": ["2"], "interleave_layout": ["0"], "fill_mode": ["0"]},
    }
    build = "@%lead st.shared.b32 [%mine+1024], 0; bar.warp.sync -1;"
    for name, values in fields.items():
        bits = 64 if name in ("global_address", "global_stride") else 32
        build += "".join(
            f"@%first tensormap.replace.tile.{name}.{space}.b1024.b{bits} {place}, {each};" for each in values
        )
    copy = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    release = (
        "fence.proxy.tensormap::generic.release.gpu;"
        if space == "global"
        else f"@%lead {copy} [%scratch], {place}, 128;"
    )
    acquire = "fence.proxy.tensormap::generic.acquire.gpu [%scratch], 128;"
    use = f"{expecting(1024)} @%first {LOAD} [%s], [%scratch, {{48, 8}}], [%s+2048]; {DUMP}"
    options = {"threads": 256, "smem": 2056, "source": source, "out": out, "scratch": words(32)}
    clean(build + release + acquire + use, **options)
    box = torch.nn.functional.pad(source, (0, 10, 0, 4))[8:, 48:]
    assert torch.equal(out[swizzled(2 * torch.arange(len(out)), 64) // 2], box.flatten())
    assert "no acquire fence" in always("race", build + release + use, **options)
    if space == "global":
        assert "no release fence" in always("race", build + acquire + use, **options)
    always("invalid", build.replace("1, 16;", "1, 257;"), **options)
    always("unsupported", build.replace("1, 1;", "1, 2;") + release + acquire + use, **options)


def test_a_launch_control_response_can_be_read_as_nvidias_kernels_read_it():
    body = f"""mbarrier.init.shared.b64 [%s+16], 1; mov.u32 %r4, 0; .reg .b128 answer;
        mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ctaid.y; mov.u32 %r2, %ctaid.z;
        WORK: mad.lo.u32 %r3, %r2, 3, %r1; mad.lo.u32 %r3, %r3, 2, %r0;
        {element("done", 4, "%r3")} red.global.add.u32 [%d7], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%s+16], 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%s], [%s+16];
        {wait("%s+16", "%r4")} xor.b32 %r4, %r4, 1;
        ld.shared.v4.b32 {{%r0, %r1, %r3, _}}, [%s]; setp.eq.u32 %p0, %r3, 0; @%p0 ret;
        shr.u32 %r2, %r1, 16; and.b32 %r1, %r1, 0xffff; ld.shared.b128 answer, [%s];
        clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{%r5, %r6, %r7, _}}, answer;
        setp.ne.u32 %p0, %r5, %r0; setp.ne.or.u32 %p0, %r6, %r1, %p0; setp.ne.or.u32 %p0, %r7, %r2, %p0;
        @%p0 trap; bra WORK;"""
    done = words(24)
    outcome = emulator.run(replace(launch(body, threads=1, done=done), grid=(2, 3, 4)))
    assert (outcome.findings, done.tolist()) == ([], [1] * 24)
    assert 0 in outcome.counts.instructions


def test_launch_control_runs_every_cta_once():
    body = f"""mbarrier.init.shared.b64 [%s+16], 1; mov.u32 %r0, %ctaid.x; mov.u32 %r1, 0; .reg .b128 answer;
        WORK: {element("done", 4, "%r0")} red.global.add.u32 [%d7], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%s+16], 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%s], [%s+16];
        {wait("%s+16", "%r1")} xor.b32 %r1, %r1, 1; ld.shared.b128 answer, [%s];
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p0, answer; @!%p0 ret;
        clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, answer; bra WORK;"""
    done = words(20)
    outcome = emulator.run(launch(body, threads=1, blocks=20, done=done))
    assert (outcome.findings, done.tolist()) == ([], [1] * 20)
    assert 0 in outcome.counts.instructions  # Some CTA never started, because another took its work.
