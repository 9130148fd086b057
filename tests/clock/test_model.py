"""The timing model on small kernels whose cycles follow from the published rates and latencies of a B200."""

import dataclasses

import pytest

from clock.loops import B200, EX2, FMA, KEEP, LOAD, chains, looped
from emulator.handmade import element, launch, wait, words
from fmhatune.emulator import clock
from fmhatune.emulator.clock import grid, sample
from fmhatune.emulator.clock.flow import Flow
from fmhatune.emulator.trace import instructions
from fmhatune.errors import UsageError


def timed(body, **options):
    return clock.time_launch(launch(LOAD + body + KEEP, smem=options.pop("smem", 8192), **options))


@pytest.mark.parametrize(
    ("instruction", "count", "threads", "cycles", "unit"),
    [(FMA, 1, 32, 4, None), (FMA, 16, 512, 4, "issue"), (EX2, 16, 128, 8, "exp"), (EX2, 16, 256, 16, "exp")],
)
def test_latencies_and_rates(instruction, count, threads, cycles, unit):
    timing = timed(looped(chains(instruction, count, 128 // count), 40), threads=threads)
    assert timing.cycles_per_step == pytest.approx(128 * cycles, rel=0.05)
    assert max(timing.busy.values()) < 0.1 if unit is None else timing.busy[unit] > 0.85


def test_bank_conflicts_cost_passes():
    def step(stride):
        loads = chains("ld.volatile.shared.u32 %r{0}, [%r60];", 16, 4)
        return timed(f"mad.lo.u32 %r60, %t, {stride}, %s;" + looped(loads, 20), threads=256, smem=40000).cycles_per_step

    assert (step(4), step(32)) == pytest.approx((8 * 64, 8 * 64 * 8), rel=0.05)


def test_a_vector_reduction_sends_all_its_bytes():
    add = "red.relaxed.gpu.global.add.v4.f32 [%d7], {{%r0, %r1, %r2, %r3}};"
    timing = timed(element("out", 16) + looped(chains(add, 1, 16), 40), threads=128, out=words(512))
    assert timing.cycles_per_step == pytest.approx(16 * 128 * 16 / B200.store_bytes, rel=0.05)


def test_a_loop_that_ptxas_unrolls_runs_its_rounds():
    body = "ld.volatile.shared.u32 %r51, [%s]; add.u32 %r51, %r51, {};" + looped(FMA.format(0), "%r51")
    body = "st.shared.u32 [%s], 0;" + body.replace('.pragma "nounroll";', "")
    few, many = (timed(body.format(rounds)).cycles for rounds in (1003, 3003))
    assert 4 <= (many - few) / 2000 < 8


def test_a_counter_that_starts_from_an_accumulators_zero_is_not_taken_for_data():
    loop = looped("add.f32 %r53, %r53, %r0;", 200).replace("mov.u32 %r50, 0;", "mov.u32 %r53, 0; mov.u32 %r50, %r53;")
    started = launch(LOAD + loop + "mov.u32 %r0, %r53;" + KEEP)
    assert grid.survey(started, Flow(instructions(started))).visits.max() == 200


def test_a_handover_puts_both_warps_on_the_critical_chain():
    def side(mine, other, length, label):
        turn = wait(f"%s+{mine}", "%r52") + "xor.b32 %r52, %r52, 1; ld.volatile.shared.u32 %r0, [%mine];"
        signal = f"st.volatile.shared.u32 [%mine], %r0; mbarrier.arrive.shared.b64 _, [%s+{other}];"
        return looped(turn + chains(FMA, 1, length) + signal, 12, label)

    start = "@%first mbarrier.init.shared.b64 [%s+512], 32; @%first mbarrier.init.shared.b64 [%s+520], 32; bar.sync 0;"
    roles = (
        f"mov.u32 %r52, 1; {side(512, 520, 100, 'ONE')} bra END; OTHER: mov.u32 %r52, 0; {side(520, 512, 50, 'TWO')}"
    )
    timing = timed(f"{start} @!%lead bra OTHER; {roles} END:", threads=64)
    runs = {link.warps: link.cycles for link in clock.critical_chain(timing) if link.what == "run"}
    assert 400 < runs["warp 0"] < 520
    assert 200 < runs["warp 1"] < 320
    assert sum(link.cycles for link in clock.critical_chain(timing)) == pytest.approx(timing.cycles_per_step, rel=0.02)
    labels = {event["name"] for event in clock.trace_events(timing, "handover", 1) if event["ph"] == "X"}
    assert {"runs", "waits for warp 0", "waits for warp 1"} <= labels


def test_a_grid_takes_as_long_as_its_busiest_sm():
    def cycles(blocks, rounds="40", smem=200_000):
        body = "mov.u32 %r53, %ctaid.x; setp.eq.u32 %p1, %r53, 77; selp.u32 %r53, 400, 40, %p1;"
        return timed(body + looped(chains(EX2, 16, 4), rounds), threads=128, blocks=blocks, smem=smem).cycles

    wave = 40 * 64 * 8
    assert cycles(B200.sms + 1) - cycles(B200.sms) == pytest.approx(wave, rel=0.15)
    assert cycles(3 * B200.sms, "%r53") == pytest.approx(10 * wave, rel=0.05)
    assert cycles(3 * B200.sms, smem=8192) == pytest.approx(3 * wave, rel=0.07)  # Three at once share the unit.


def test_a_sample_that_is_cut_short_is_carried_over(monkeypatch):
    made = launch(LOAD + looped(chains(EX2, 16, 1) + "bar.sync 0;", 500) + KEEP, threads=128, blocks=300, smem=200_000)
    whole = clock.time_launch(made)
    monkeypatch.setattr(sample, "_TRACE_STEPS", 20_000)
    cut = clock.time_launch(made)
    assert (whole.sample.whole, cut.sample.whole) == (True, False)
    assert cut.cycles == pytest.approx(whole.cycles, rel=0.02)


def test_cluster_launch_control_deals_the_grid_to_running_ctas():
    cancel = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%s+528], [%s+512];"
    query = "ld.shared.b128 answer, [%s+528]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p2, answer;"
    ask = f"@%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+512], 16; @%first {cancel} {wait('%s+512', '%r52')}"
    start = "@%first mbarrier.init.shared.b64 [%s+512], 1; bar.sync 0; mov.u32 %r52, 0;"
    tile = f"TILE: {looped(chains(EX2, 16, 4), 40)} {ask} xor.b32 %r52, %r52, 1; {{ .reg .b128 answer; {query} }}"
    timing = timed(f"{start} {tile} @%p2 bra TILE;", blocks=5 * B200.sms, smem=200_000)
    assert timing.cycles == pytest.approx(5 * 40 * 64 * 8, rel=0.08)


def test_what_cannot_be_timed_is_refused():
    ticket = f"atom.global.add.u32 %r1, [%x], 1; {element('x', 4, '%r1')} ld.global.u32 %r0, [%d7];"
    with pytest.raises(UsageError, match="atomic counter"):
        timed(ticket, x=words(64))
    with pytest.raises(UsageError, match="ptxas refuses"):
        timed("wgmma.fence.sync.aligned;")
    made = launch("")
    with pytest.raises(UsageError, match="not sm_120"):
        clock.time_launch(dataclasses.replace(made, ptx=made.ptx.replace("sm_100a", "sm_120a")))
