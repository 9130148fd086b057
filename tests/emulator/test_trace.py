"""What a traced run records for the timing model."""

import pytest

from emulator.handmade import launch, wait
from fmhatune.emulator import trace
from fmhatune.emulator.trace import RecordKind, Treatment
from fmhatune.errors import UsageError

HANDOVER = f"""
@%first mbarrier.init.shared.b64 [%s], 32;
bar.sync 0;
@%lead bra CONSUMER;
mad.lo.u32 %r0, %t, 8, %s; st.shared.u32 [%r0+8], %t;
mbarrier.arrive.shared.b64 _, [%s];
ret;
CONSUMER:
{wait("%s")}
"""
COUNTED_LOOP = "mov.u32 %r0, %ctaid.x; LOOP: sub.s32 %r0, %r0, 1; setp.ge.s32 %p0, %r0, 0; @%p0 bra LOOP;"
TREATMENTS = {"bar.sync": Treatment.EVENT, "mbarrier.arrive": Treatment.EVENT, "mbarrier.try_wait": Treatment.POLL}


def edit_of(code):
    def treatment(opcode):
        named = ".".join(opcode.split(".")[:2])
        return Treatment.MEASURE if named == "st.shared" else TREATMENTS.get(named, Treatment.KEEP)

    branches = [(place, each) for place, each in enumerate(code) if each.targets]
    starts = {0, *(place + 1 for place, _ in branches), *(each.targets[0] for _, each in branches)}
    return trace.Edit([treatment(each.opcode) for each in code], sorted(starts))


def subjects(records, kind):
    return records["subject"][records["kind"] == kind].tolist()


def test_a_wait_awaits_the_phase_that_was_signalled():
    made = launch(HANDOVER, threads=64)
    code = trace.instructions(made)
    traced = trace.record(made, edit_of(code), [0], 10**6, 10**6)
    ((consumer, producer),) = traced.clusters
    assert len(subjects(consumer, RecordKind.EVENT)) == 2  # However often it polled.
    assert subjects(consumer, RecordKind.AWAIT) == subjects(producer, RecordKind.SIGNAL)
    (store,) = traced.totals[[each.opcode == "st.shared.u32" for each in code]]
    assert (store["runs"], store["shared_bytes"], store["bank_conflicts"]) == (1, 128, 1)


@pytest.mark.parametrize("alone", [False, True])
def test_visits_are_counted_for_each_cluster(alone):
    made = launch(COUNTED_LOOP, blocks=9)
    visits = trace.count_visits(made, edit_of(trace.instructions(made)), [8, 2], 0, alone, 10**6)
    assert visits.tolist() == [[1, 9, 1], [1, 3, 1]]


def test_a_long_cluster_is_cut_short():
    made = launch(COUNTED_LOOP, blocks=1000)
    ((records,),) = trace.record(made, edit_of(trace.instructions(made)), [999, 1], 100, 100).clusters
    assert records["kind"][-1] == RecordKind.CUT


def test_a_deadlock_is_refused():
    made = launch(HANDOVER, threads=32)
    with pytest.raises(UsageError, match="deadlock"):
        trace.record(made, edit_of(trace.instructions(made)), [0], 10**6, 10**6)
