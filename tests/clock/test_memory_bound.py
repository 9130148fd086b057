"""The timing model on kernels that wait for memory, and on calls of several launches."""

from dataclasses import replace

import pytest
import torch

from clock.loops import B200, EX2, KEEP, LOAD, chains, looped
from emulator.handmade import element, launch, words
from fmhatune.emulator import clock
from fmhatune.emulator.launch import untouched_zeros

ROUNDS, THREADS, COPIES = 48, 128, 4
ROUND_BYTES = 16 * THREADS * COPIES
DRAM_BYTES_A_CYCLE = B200.dram_bytes_per_second / (B200.mhz * 1e6)


def streamed(ctas, rounds_in_flight):
    """The cycles in which each CTA copies a part of a tensor of its own."""
    copies = "".join(f"cp.async.cg.shared.global [%r60], [%d7+{16 * THREADS * n}], 16;" for n in range(COPIES))
    step = (
        f"{copies} cp.async.commit_group; cp.async.wait_group {rounds_in_flight - 1}; add.u64 %d7, %d7, {ROUND_BYTES};"
    )
    start = (
        f"mov.u32 %r61, %ctaid.x; mad.lo.u32 %r61, %r61, {ROUNDS * ROUND_BYTES // 16}, %t; {element('x', 16, '%r61')}"
    )
    body = f"{start} mad.lo.u32 %r60, %t, 16, %s; {looped(step, ROUNDS)} cp.async.wait_all;"
    x = untouched_zeros([ctas, ROUNDS * ROUND_BYTES], torch.uint8)
    return clock.time_launch(launch(body, threads=THREADS, blocks=ctas, smem=200_000, x=x)).cycles - B200.launch


def test_a_stream_is_bound_by_dram_or_by_its_bytes_in_flight():
    at_full_speed = ROUNDS * ROUND_BYTES / DRAM_BYTES_A_CYCLE
    assert 1 <= streamed(B200.sms, 16) / (B200.sms * at_full_speed) < 1.1
    assert 1 <= streamed(B200.sms, 1) / (ROUNDS * B200.dram_latency) < 1.2
    # The SMs that have only one CTA leave their bandwidth to those that have two.
    assert 1 <= streamed(222, 16) / (222 * at_full_speed) < 1.15


def test_the_sm_that_ends_last_does_the_work_of_the_last_to_arrive():
    def cycles(rounds):
        arrive = "@%first atom.acq_rel.gpu.global.add.u32 %r60, [%count], 1; @%first st.shared.u32 [%s+512], %r60;"
        is_last = "bar.sync 0; ld.shared.u32 %r60, [%s+512]; setp.ne.u32 %p1, %r60, 19; @%p1 exit;"
        body = LOAD + arrive + is_last + looped(chains(EX2, 16, 4), rounds) + KEEP
        return clock.time_launch(launch(body, blocks=20, count=words(1))).cycles

    assert cycles(30) - cycles(10) == pytest.approx(20 * 64 * 8, rel=0.05)


def test_a_launch_may_start_beside_the_one_before_and_finds_its_output_in_l2():
    x, work = words(32), looped(chains(EX2, 16, 4), 10)

    def first(trigger="griddepcontrol.launch_dependents;", smem=1024):
        body = f"{trigger} {LOAD} {work} {work.replace('LOOP', 'MORE')} {KEEP} st.global.u32 [%x], %r0;"
        return clock.time_launch(launch(body, smem=smem, x=x))

    body = f"{LOAD} {work} {KEEP} griddepcontrol.wait; {element('x', 4)} ld.volatile.global.u32 %r0, [%d7]; {KEEP}"
    plain = launch(body, smem=8192, x=x)
    early, before = replace(plain, programmatic=True), first()
    cold, warm = clock.time_launch(plain).cycles, clock.time_launch(plain, after=before).cycles
    assert cold - warm == pytest.approx(B200.dram_latency - B200.l2_latency, rel=0.05)
    assert warm - clock.time_launch(early, after=before).cycles == pytest.approx(10 * 64 * 8, rel=0.1)
    for leaves_no_start in (first(trigger=""), first(smem=230_000)):
        assert clock.time_launch(early, after=leaves_no_start).cycles == warm
