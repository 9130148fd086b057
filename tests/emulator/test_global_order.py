"""Races in global memory: between warps, between CTAs, and between a launch and the one before it."""

from dataclasses import replace

import pytest
import torch

from emulator.handmade import SEEDS, always, clean, element, findings, launch, wait, words
from fmhatune import emulator

CTAS = 5
NUMBERED = "mov.u32 %r0, %ctaid.x; mad.lo.u32 %r1, %r0, 64, %t; add.u32 %r2, %r1, 1;"  # %r1 is the thread in the grid.
STORE = f"{element('parts', 4, '%r1')} st.global.u32 [%d7], %r2;"
BULK_STORE = f"""st.shared.u32 [%mine], %r2; fence.proxy.async; bar.sync 0; {element("parts", 256, "%r0")}
    @%first cp.async.bulk.global.shared::cta.bulk_group [%d7], [%s], 256; cp.async.bulk.commit_group;"""
FENCE = "@%first fence.acq_rel.gpu;"
COUNT = "@%first atom.relaxed.gpu.global.add.u32 %r3, [%count], 1;"


def combine(store=STORE, barrier="bar.sync 0;", arrive=FENCE + COUNT + FENCE, load="ld.global.u32"):
    """Each CTA stores 64 parts. The last to arrive sums those of all CTAs, and resets the counter."""
    loads = "".join(f"{load} %r5, [%d7+{256 * cta}]; add.u32 %r4, %r4, %r5;" for cta in range(CTAS))
    return f"""{NUMBERED} {store} {barrier} {arrive}
        @%first st.shared.u32 [%s+512], %r3; bar.sync 0; ld.shared.u32 %r3, [%s+512];
        setp.ne.u32 %p0, %r3, {CTAS - 1}; @%p0 exit;
        mov.u32 %r4, 0; {element("parts", 4)} {loads} {element("out", 4)} st.global.u32 [%d7], %r4;
        @%first st.global.u32 [%count], 0; @%first st.global.u32 [%last], %r0;"""


def combining():
    tensors = {"parts": words(CTAS, 64), "count": words(1), "out": words(64), "last": words(1)}
    return {"threads": 64, "blocks": CTAS, **tensors}


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"arrive": "@%first atom.acq_rel.gpu.global.add.u32 %r3, [%count], 1;"},
        {"arrive": "@%first membar.gl; @%first atom.global.add.u32 %r3, [%count], 1; @%first fence.sc.sys;"},
        {"barrier": "fence.acq_rel.gpu; bar.sync 0;", "arrive": f"{COUNT} bar.sync 0; fence.acq_rel.gpu;"},
        {"store": BULK_STORE, "barrier": "cp.async.bulk.wait_group 0;"},
    ],
)
def test_the_last_cta_to_arrive_may_read_what_all_have_released(form):
    options, lasts = combining(), set()
    made = launch(combine(**form), **options)
    for seed in range(12):
        options["out"].zero_()
        assert emulator.run(made, seed, strict=True).findings == []
        assert torch.equal(options["out"], torch.arange(1, 64 * CTAS + 1).view(CTAS, 64).sum(0).int())
        lasts.add(options["last"].item())
    assert len(lasts) > 1


@pytest.mark.parametrize(
    ("form", "advice"),
    [
        ({"barrier": ""}, "a barrier between"),
        ({"arrive": COUNT + FENCE}, "a release and an acquire at gpu scope"),
        ({"arrive": FENCE + COUNT}, "no acquire at gpu scope"),
        ({"arrive": "fence.acq_rel.cta;" + COUNT + FENCE}, "at gpu scope"),
        ({"arrive": "fence.acquire.gpu;" + COUNT + FENCE}, "at gpu scope"),
        ({"arrive": FENCE + COUNT + "fence.release.gpu;"}, "no acquire"),
        ({"arrive": FENCE + COUNT.replace("gpu", "cta") + FENCE}, "at gpu scope"),
        ({"arrive": "@%first atom.release.gpu.global.add.u32 %r3, [%count], 1;"}, "no acquire"),
        ({"store": BULK_STORE, "barrier": "cp.async.bulk.wait_group.read 0;"}, "without .read"),
        ({"load": "ld.global.nc.u32"}, "ld.global.nc is only for"),
    ],
)
def test_a_combine_that_lacks_a_step_races_on_every_seed(form, advice):
    for seed in SEEDS:
        found = emulator.run(launch(combine(**form), **combining()), seed).findings
        assert {finding.kind for finding in found} == {"race"}
        assert any(" of parts: nothing orders the " in each.message and advice in each.message for each in found)


def test_only_a_strict_run_needs_an_acquire_before_loads_that_bypass_the_l1():
    body = combine(arrive=FENCE + COUNT, load="ld.global.cg.u32")
    clean(body, **combining())
    assert "no acquire" in always("race", body, strict=True, **combining())


def test_warps_of_one_cta_need_a_barrier():
    body = f"""{element("x", 4)} st.global.u32 [%d7], %t; BARRIER
        xor.b32 %r0, %t, 32; {element("x", 4, "%r0")} ld.global.u32 %r1, [%d7];"""
    clean(body.replace("BARRIER", "bar.sync 0;"), threads=64, x=words(64))
    message = always("race", body.replace("BARRIER", ""), threads=64, x=words(64))
    assert all(part in message for part in ("of x: ", "warp 0 of CTA (0, 0, 0)", "warp 1 of", "`ld.global`"))


READS = {
    "ld": "ld.global.u32 %r1, [%x+20];",
    "cp.async": "@%first cp.async.cg.shared.global [%s], [%x+16], 16; cp.async.wait_all;",
    "bulk": f"""@%first mbarrier.init.shared.b64 [%s+64], 1;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+64], 32;
        @%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%x], 32, [%s+64];
        {wait("%s+64")}""",
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("writer", [0, 1])
def test_a_read_races_with_another_ctas_write_whichever_runs_first(read, writer):
    def body(byte):
        return f"""mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, {writer}; @%p0 st.global.u8 [%x+{byte}], 7; @%p0 exit;
            {read}"""

    assert always("race", body(21), blocks=2, x=words(16)).startswith("byte 21 of x: nothing orders")
    clean(body(32), blocks=2, x=words(16))


def test_a_kernel_that_works_in_place_does_so_once():
    x, y = torch.arange(128).int(), words(128)
    step = "ld.global.u32 %r3, [%d7]; add.u32 %r3, %r3, 1; st.global.u32 [%d7], %r3;"
    body = f"{NUMBERED} {element('y', 4, '%r1')} red.global.add.u32 [%d7], 1; {element('x', 4, '%r1')} {step}"
    outcome = emulator.run(launch(body, threads=64, blocks=2, x=x, y=y))
    assert (outcome.findings, x.tolist(), y.tolist()) == ([], list(range(1, 129)), [1] * 128)
    assert outcome.counts.totals()["global_bytes"] == 3 * 4 * 128


def test_ctas_may_store_the_same_value_and_read_it_back():
    body = f"mov.u32 %r0, %ctaid.x; {element('x', 4)} st.global.u32 [%d7], VALUE; ld.global.u32 %r1, [%d7];"
    clean(body.replace("VALUE", "%t"), blocks=3, x=words(32))
    assert "CTA (1, 0, 0), `st.global`" in always("race", body.replace("VALUE", "%r0"), blocks=3, x=words(32))


def test_atomics_race_with_plain_accesses_but_not_with_each_other():
    add = "@%first red.global.add.f32 [%x], 0f3f800000;"
    clean(add, blocks=4, x=torch.zeros(1))
    always(
        "race",
        f"mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, 0; @%p0 st.global.u32 [%x], 0; {add}",
        blocks=4,
        x=words(1),
    )
    always("race", f"{add} ld.global.u32 %r0, [%x];", blocks=4, x=words(1))


def in_turns(turn, complete="cp.async.bulk.wait_group 0;"):
    """Each CTA adds to the sums when the semaphore has reached its turn."""
    return f"""{NUMBERED} {turn} cvt.rn.f32.u32 %r2, %r2; st.shared.u32 [%mine], %r2; fence.proxy.async;
        @!%first bra READY; AGAIN: ld.acquire.gpu.global.u32 %r3, [%turn]; setp.ne.u32 %p0, %r3, %r0; @%p0 bra AGAIN;
        READY: bar.sync 0;
        @%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%sums], [%s], 256;
        cp.async.bulk.commit_group; {complete} @%first red.release.gpu.global.add.u32 [%turn], 1;"""


def take_turns(body, seed=0, **settings):
    sums = torch.zeros(64)
    made = launch(body, threads=64, blocks=8, smem=200_000, sums=sums, turn=words(1))
    return emulator.run(made, seed, strict=True, ordered_sums=True, **settings).findings, sums


BACKWARDS = "sub.u32 %r0, 7, %r0;"


@pytest.mark.parametrize("seed", SEEDS)
def test_ctas_may_wait_for_earlier_ones_and_for_resident_ones(seed):
    for turn, sm_count in (("", 1), ("", 8), (BACKWARDS, 8)):
        found, sums = take_turns(in_turns(turn), seed, sm_count=sm_count)
        assert (found, sums.tolist()) == ([], torch.arange(1, 513).view(8, 64).sum(0).tolist())


def test_a_wait_for_a_cta_that_cannot_start_is_a_deadlock():
    [finding], _ = take_turns(in_turns(BACKWARDS), sm_count=4)
    assert finding.kind == "deadlock"
    assert "the flag at byte 0 of turn to change from 0" in finding.message
    assert "4 SMs hold no more than 4 of these CTAs" in finding.message


@pytest.mark.parametrize("seed", SEEDS)
def test_ordered_sums_need_each_addition_to_be_complete_before_the_next(seed):
    [finding], _ = take_turns(in_turns("", "cp.async.bulk.wait_group.read 0;"), seed)
    assert finding.kind == "race"
    assert "the sum can differ from run to run" in finding.message


def test_a_lock_orders_its_holders():
    total = words(1)
    body = """@!%first exit; AGAIN: atom.acquire.gpu.global.cas.b32 %r0, [%lock], 0, 1;
        setp.ne.u32 %p0, %r0, 0; @%p0 bra AGAIN;
        ld.global.u32 %r1, [%total]; add.u32 %r1, %r1, 1; st.global.u32 [%total], %r1;
        st.release.gpu.global.u32 [%lock], 0;"""
    clean(body, strict=True, blocks=6, lock=words(1), total=total)
    assert total.item() == 6 * len(SEEDS)
    always("race", body.replace("st.release", "st.relaxed"), blocks=6, lock=words(1), total=total)


def test_reading_a_flag_again_and_again_is_no_deadlock():
    body = """mov.u32 %r0, 0; AGAIN: ld.volatile.global.u32 %r1, [%x];
        add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 50; @%p0 bra AGAIN;"""
    assert findings(body, blocks=2, x=words(1)) == [[]] * len(SEEDS)


WAIT, TRIGGER = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
READ_0, WRITE_0 = "ld.global.u32 %r0, [%x];", "st.global.u32 [%x], 1;"
READ_1, WRITE_1 = "ld.global.u32 %r0, [%x+4];", "st.global.u32 [%x+4], 1;"


def last_of(*bodies, programmatic=True):
    x, outcome = words(2), None
    for body in bodies:
        outcome = emulator.run(replace(launch(body, threads=64, x=x), programmatic=programmatic), after=outcome)
    return [finding.message for finding in outcome.findings]


def test_a_programmatic_launch_must_wait_before_it_touches_what_the_one_before_does():
    first = WRITE_0 + READ_1
    assert last_of(first, READ_1 + WAIT + READ_0 + "bar.sync 0;" + WRITE_1) == []
    assert last_of(first, f"@%lead {WAIT} bar.sync 0; {READ_0}") == []
    assert last_of(first, READ_0, programmatic=False) == []
    for second, clash in (
        (READ_0 + WAIT, "byte 0 of x: an earlier launch writes"),
        (f"@%lead {WAIT} {READ_0}", "byte 0 of x: an earlier launch writes"),
        (WRITE_1 + WAIT, "byte 4 of x: an earlier launch reads"),
    ):
        [message] = last_of(first, second)
        assert message.startswith(clash)


def test_a_launch_that_lets_the_next_start_early_leaves_the_one_before_it_running():
    assert last_of(WRITE_0, WAIT + TRIGGER + WRITE_1, READ_0) == []
    assert len(last_of(WRITE_0, TRIGGER + WAIT + WRITE_1, READ_0 + READ_1)) == 2
    assert last_of(WRITE_0, TRIGGER + WAIT + WRITE_1, WAIT + READ_0 + READ_1) == []
