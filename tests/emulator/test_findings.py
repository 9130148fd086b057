"""Each kind of finding, beside the same kernel with its fault mended."""

import pytest
import torch

from emulator.handmade import always, clean, element, findings, launch, registers, wait, words
from fmhatune import emulator

INIT = "@%first mbarrier.init.shared.b64 [%s+512], {}; bar.sync 0;"
LOAD = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%x], 128, [%s+512];"
EXPECT = "mbarrier.arrive.expect_tx.shared.b64 _, [%s+512], {};"
STORE = "@%first cp.async.bulk.global.shared::cta.bulk_group [%x], [%s], 128; cp.async.bulk.commit_group;"
OUTPUT = f"{element('x', 4)} st.global.b32 [%d7], %r0;"
ALLOCATE = """@%lead tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s], 32; bar.sync 0;
    ld.shared.b32 %r1, [%s]; and.b32 %r2, %warp, 3; mad.lo.u32 %r2, %r2, 0x200000, %r1;"""
FREE = "bar.sync 0; @%lead tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;"
TENSOR_STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r2], {%t}; tcgen05.wait::st.sync.aligned;"
TENSOR_LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r2]; tcgen05.wait::ld.sync.aligned;"


def fetch(size=128):
    return f"{INIT.format(1)} @%first {EXPECT.format(size)} @%first {LOAD}"


def test_a_deadlock_names_who_waits_for_what():
    body = f"{INIT.format(2)} @%first mbarrier.arrive.shared.b64 _, [%s+512];\n"
    body += f"@%lead bra WAIT; bar.sync 3, 96; ret;\nWAIT:\n{wait('%s+512')}"
    message = always("deadlock", body, threads=96)
    assert "warp 0 in `mbarrier.try_wait` at PTX line 13 waiting for phase 0" in message
    assert "shared byte 512, which lacks 1 of 2 arrivals" in message
    assert "warps 1-2 in `bar.sync` at PTX line 11 waiting for named barrier 3 (64 of 96" in message


def test_a_wait_with_a_time_limit_is_a_deadlock_and_not_a_trap():
    body = f"""{INIT.format(1)} mov.u64 %d0, %globaltimer;
        AGAIN: mbarrier.try_wait.parity.shared.b64 %p0, [%s+512], 0; @%p0 ret;
        mov.u64 %d1, %globaltimer; sub.u64 %d1, %d1, %d0; setp.gt.u64 %p1, %d1, 100000; @%p1 trap; bra AGAIN;"""
    always("deadlock", body)


def test_polling_two_barriers_is_no_deadlock_while_one_can_complete():
    body = f"""@%first mbarrier.init.shared.b64 [%s+520], 1; {fetch()}
        AGAIN: mbarrier.test_wait.parity.shared.b64 %p0, [%s+520], 0; @%p0 trap;
        mbarrier.test_wait.parity.shared.b64 %p0, [%s+512], 0; @!%p0 bra AGAIN;"""
    clean(body, x=words(32))


@pytest.mark.parametrize(("size", "said"), [(144, "and 16 bytes"), (64, "64 bytes too many")])
def test_a_wrong_byte_count_is_a_deadlock(size, said):
    assert said in always("deadlock", fetch(size) + wait("%s+512"), x=words(32))


def test_a_wait_that_could_be_lapped_is_found_even_when_it_passes():
    arrive = "@%first mbarrier.arrive.shared.b64 _, [%s+512];"
    body = f"{INIT.format(1)} {arrive} @%lead bra ON; {wait('%s+512')} ON: BARRIER {arrive}"
    always("deadlock", body.replace("BARRIER", ""), threads=64)
    assert any("misses the phase" in each[0].message for each in findings(body.replace("BARRIER", ""), threads=64))
    clean(body.replace("BARRIER", "bar.sync 0;"), threads=64)


def test_warps_that_store_the_same_value_do_not_race():
    same, read = "st.shared.v2.b32 [%s], {7, 8};", f"ld.shared.b32 %r0, [%s]; {OUTPUT}"
    options = {"threads": 96, "x": words(96)}
    clean(f"{same} bar.sync 0; {read}", strict=True, **options)
    assert options["x"].tolist() == [7] * 96
    clean(
        "and.b32 %r0, %t, 7; mad.lo.u32 %r0, %r0, 16, %s; stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r0], {%rank};",
        **options,
    )
    always("race", "st.shared.v2.b32 [%s], {7, %warp};", **options)
    always("race", same + read, **options)
    # A later store must follow every one of them, and not only the last.
    two_meet = "setp.eq.u32 %p0, %warp, 2; @%p0 ret; bar.sync 1, 64;"
    always("race", f"{same} {two_meet} @%first st.shared.b32 [%s], 9;", **options)


def test_a_race_is_found_whichever_warp_goes_first():
    body = "@%lead st.shared.b32 [%mine], %t;\n{}\n@!%lead ld.shared.b32 %r0, [%mine+-128];"
    message = always("race", body.format(""), threads=64)
    assert "the write by warp 0 of CTA (0, 0, 0), `st.shared` at PTX line 10" in message
    assert "the read by warp 1 of CTA (0, 0, 0), `ld.shared` at PTX line 12" in message
    clean(body.format("bar.sync 0;"), threads=64)


def test_neighbouring_bytes_do_not_race():
    clean("add.u32 %r0, %s, %warp; st.shared.u8 [%r0], %t;", threads=512)


def test_a_finding_gives_source_lines():
    made = launch(".loc 1 42 7\ntrap;")
    made = emulator.Launch(**{**vars(made), "ptx": made.ptx + '\n.file 1 "/somewhere/softmax.py"\n'})
    [finding] = emulator.run(made).findings
    assert finding.kind == "trap" and "at PTX line 11 (softmax.py:42)" in finding.message


def test_reading_a_copy_needs_its_barrier():
    read = "ld.shared.b32 %r0, [%mine];"
    always("race", fetch() + read + wait("%s+512"), x=words(32))
    clean(fetch() + wait("%s+512") + read, x=words(32))


def test_a_copy_must_not_overwrite_what_is_still_being_read():
    body = f"""{fetch()} {wait("%s+512")} bar.sync 0; ld.shared.b32 %r0, [%s]; BARRIER
        @%first {EXPECT.format(128)} @%first {LOAD} {wait("%s+512", 1)}"""
    always("race", body.replace("BARRIER", ""), threads=64, x=words(32))
    clean(body.replace("BARRIER", "bar.sync 0;"), threads=64, x=words(32))


def test_a_copy_of_ordinary_stores_needs_a_proxy_fence_on_either_side_of_the_barrier():
    body = "@!%lead st.shared.b32 [%mine+-128], %t; {} bar.sync 0; {}" + STORE + "cp.async.bulk.wait_group 0;"
    fence, x = "fence.proxy.async.shared::cta;", words(32)
    assert "no fence.proxy.async" in always("race", body.format("", ""), threads=64, x=x)
    always("race", fence + body.format("", ""), threads=64, x=x)
    always("race", body.format("@%lead " + fence, ""), threads=64, x=x)
    clean(body.format(fence, ""), threads=64, x=x)
    clean(body.format("", fence), threads=64, x=x)
    assert x.tolist() == list(range(32, 64))


def test_a_cta_must_not_exit_under_a_copy():
    assert "can exit before" in always("race", fetch(), x=words(32))
    always("race", "st.shared.b32 [%mine], %t; fence.proxy.async;" + STORE, x=words(32))


def test_a_cta_must_not_exit_under_its_neighbours_signal():
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""{INIT.format(1)} {sync} xor.b32 %r0, %rank, 1; mapa.shared::cluster.u32 %r0, %s, %r0;
        @%first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r0+512];"""
    always("race", body, cluster=2)
    clean(body + sync, cluster=2)
    clean(body + wait("%s+512"), cluster=2)


def test_a_relaxed_cluster_barrier_orders_only_what_was_fenced():
    body = """@%first mbarrier.init.shared.b64 [%s], 1; {} barrier.cluster.arrive.relaxed; barrier.cluster.wait;
        mbarrier.test_wait.parity.shared.b64 %p0, [%s], 0;"""
    always("race", body.format(""), threads=64, cluster=2)
    clean(body.format("fence.mbarrier_init.release.cluster;"), threads=64, cluster=2)


def test_a_flag_in_memory_orders_what_it_releases():
    body = """@%first st.shared.b32 [%s], 0; bar.sync 0; @%lead bra WRITE;
        SPIN: ld.acquire.cta.shared.b32 %r0, [%s]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN;
        ld.shared.b32 %r0, [%s+4]; ret;
        WRITE: st.shared.b32 [%s+4], 7; st.{}.cta.shared.b32 [%s], 1;"""
    always("race", body.format("relaxed"), threads=64)
    clean(body.format("release"), threads=64)


def test_wgmma_registers_need_their_fence_and_their_wait():
    fill = "mad.lo.u32 %r9, %t, 16, %s; st.shared.v4.b32 [%r9], {0, 0, 0, 0}; fence.proxy.async; bar.sync 0;"
    product = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {registers(0, 4)},"
    product += "0x1000080040, 0x1000080040, 1, 1, 1, 0, 0;"
    zero, fence = " ".join(f"add.f32 %r{n}, 0.0, 0.0;" for n in range(4)), "wgmma.fence.sync.aligned;"
    commit, done = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
    options = {"threads": 128, "smem": 2048, "x": words(128)}
    clean(fill + zero + fence + product + commit + done + OUTPUT, **options)
    # Compilers sink moves below the fence, and ptxas removes them.
    halves, packed = "cvt.rn.bf16.f32 %h0, 0.0;", "mov.b32 %r1, {%h0, %h0}; mov.b32 %r0, %r1;"
    clean(fill + zero + halves + fence + packed + product + commit + done, **options)
    always("race", fill + zero + fence + halves + packed + product + commit + done, **options)
    assert "wgmma.fence" in always("race", fill + fence + zero + product + commit + done, **options)
    assert "wait_group" in always("race", fill + zero + fence + product + commit + OUTPUT + done, **options)
    assert "wait_group" in always("race", fill + zero + fence + product + done + OUTPUT, **options)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("bounds", "ld.global.b32 %r0, [%x+128];"),
        ("bounds", "st.global.b32 [%x+-4], 0;"),
        ("bounds", "st.global.b32 [0], 0;"),
        ("bounds", "st.shared.b32 [%s+1024], 0;"),
        ("bounds", "ld.shared.b32 %r0, [%s+-4];"),
        ("bounds", "mapa.shared::cluster.u32 %r0, %s, 1; st.shared::cluster.b32 [%r0], 0;"),
        ("bounds", "ld.param.b64 %d0, [p_x+8];"),
        ("misaligned", "ld.global.v2.b32 {%r0, %r1}, [%x+4];"),
        ("misaligned", "st.shared.b32 [%s+2], 0;"),
        ("misaligned", "mbarrier.init.shared.b64 [%s+4], 1;"),
        ("barrier", "mbarrier.arrive.shared.b64 _, [%s];"),
        ("barrier", INIT.format(1) + "mbarrier.arrive.shared.b64 _, [%s+512], 2;"),
        ("barrier", INIT.format(32) + "st.shared.b32 [%s+512], 0; mbarrier.arrive.shared.b64 _, [%s+512];"),
        ("barrier", "bar.sync 16;"),
        ("barrier", "bar.sync 1, 48;"),
        ("barrier", "bar.arrive 1, 64; bar.arrive 1, 64;"),
        ("barrier", "bar.arrive 1, 64; bar.sync 1, 96;"),
        ("divergence", "@%first bar.sync 0;"),
        ("divergence", "@%first bra.uni END; END:"),
        ("deadlock", "@%first bra ALONE; shfl.sync.idx.b32 %r0, %t, 0, 31, -1; ret; ALONE: bar.sync 0;"),
        ("uninitialized", OUTPUT),
        ("uninitialized", "ld.global.b32 %r0, [%d0];"),
        ("step_limit", "AGAIN: bra AGAIN;"),
        ("trap", "trap;"),
    ],
)
def test_small_faults(kind, body):
    always(kind, body, x=words(32))


def test_the_gaps_of_a_view_are_out_of_bounds():
    view = words(4, 8)[:, :4]
    clean("st.global.b32 [%x+44], 1;", x=view)
    assert "between its rows" in always("bounds", "st.global.b32 [%x+48], 1;", x=view)


@pytest.mark.parametrize(
    "instruction",
    [
        "frobnicate.b32 %r0, %t;",
        "add.cc.u32 %r0, %t, 1;",
        "add.rn.wobbly.f32 %r0, %t, %t;",
        "add.u32 %r0, %t, 1, 2;",
        "fma.rn.f64 %d0, %d0, %d0, %d0;",
        "mov.u32 %r0, %smid;",
        "fence.proxy.alias;",
        "tcgen05.shift.cta_group::1.down [%t];",
        "tcgen05.ld.sync.aligned.32x32b.x1.pack::16b.b32 {%r0}, [%t];",
    ],
)
def test_what_is_not_known_is_never_skipped(instruction):
    assert instruction.split()[0].rstrip(";") in always("unsupported", instruction)


def test_uninitialized_memory_counts_only_if_it_reaches_the_output():
    read = "ld.shared.b32 %r1, [%mine];\n"
    message = always("uninitialized", read + "max.f32 %r0, %r1, 0.0;" + OUTPUT, x=words(32))
    assert "`ld.shared` at PTX line 10" in message
    copied = f"st.shared.b32 [%mine], %r1; fence.proxy.async; {STORE} cp.async.bulk.wait_group 0;"
    always("uninitialized", read + copied, x=words(32))
    clean(read + "selp.b32 %r0, %t, %r1, %lead;" + OUTPUT, x=words(32))
    always("uninitialized", ALLOCATE + TENSOR_LOAD + OUTPUT + FREE, x=words(32))


def test_lane_0_means_the_warps_own_lanes_unless_the_run_is_strict():
    body, x = ALLOCATE + TENSOR_STORE + TENSOR_LOAD.replace("%r2", "%r1") + OUTPUT + FREE, words(128)
    clean(body, threads=128, x=x)
    assert x.tolist() == list(range(128))
    assert "not this warp's" in always("bounds", body, strict=True, threads=128, x=x)


def test_tensor_memory_belongs_to_its_allocation_and_its_warp():
    x = words(128)
    clean(ALLOCATE + TENSOR_STORE + TENSOR_LOAD + OUTPUT + FREE, threads=128, x=x)
    assert torch.equal(x, torch.arange(128, dtype=torch.int32))
    assert "columns 32 to 32" in always("bounds", ALLOCATE + TENSOR_STORE.replace("%r2", "%r2+32") + FREE)
    assert "not this warp's" in always("bounds", ALLOCATE + TENSOR_STORE.replace("%r2", "%r1+0x200000") + FREE)
    always("bounds", ALLOCATE + FREE + TENSOR_STORE)
    always("leak", ALLOCATE)
    always("invalid", ALLOCATE.replace("], 32", "], 48"))
    always("invalid", "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" + ALLOCATE)
    always("deadlock", (ALLOCATE * 2).replace("], 32", "], 512"))


HANDOVER = f"""{ALLOCATE} setp.eq.u32 %p0, %warp, 4; @!%lead bra ON; {TENSOR_STORE} BEFORE
    ON: bar.sync 0; @!%p0 bra END; AFTER {TENSOR_LOAD} tcgen05.fence::before_thread_sync; END: {FREE}"""


def test_a_store_to_tensor_memory_must_be_waited_for():
    body = HANDOVER.replace("BEFORE", "").replace("AFTER", "")
    clean(body, threads=160)
    assert "tensor memory lane 0, column 0" in always(
        "race", body.replace("tcgen05.wait::st.sync.aligned;", ""), threads=160
    )


@pytest.mark.parametrize("before", ["", "tcgen05.fence::before_thread_sync;"])
@pytest.mark.parametrize("after", ["", "tcgen05.fence::after_thread_sync;"])
def test_a_strict_run_needs_both_tensor_fences(before, after):
    found = findings(HANDOVER.replace("BEFORE", before).replace("AFTER", after), strict=True, threads=160)
    assert {each[0].kind if each else None for each in found} == {None if before and after else "race"}


def test_a_strict_run_needs_a_wait_in_every_phase():
    arrive = "mbarrier.arrive.shared.b64 _, [%s+512];"
    clean(INIT.format(32) + arrive + arrive)
    always("barrier", INIT.format(32) + arrive + arrive, strict=True)
    clean(INIT.format(32) + arrive + wait("%s+512") + arrive, strict=True)


def test_a_register_split_must_fit_the_pool():
    body = """setp.lt.u32 %p0, %t, 128; @%p0 setmaxnreg.dec.sync.aligned.u32 {};
        @!%p0 setmaxnreg.inc.sync.aligned.u32 240; bar.sync 0;"""
    clean(body.format(24), threads=384)
    assert "240 registers a thread (it holds 168" in always("registers", body.format(32), threads=384)
    always("registers", body.format(20), threads=384)
    always("registers", body.format(176), threads=384)
