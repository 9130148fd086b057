"""What PTX and SASS have in common, by which a path through the one is found in the other.

An event is an instruction that ptxas neither removes nor merges, and that it seldom reorders: a barrier, a copy or an
asynchronous MMA. Between events, the two kinds of code hold about the same amount of each kind of work.
"""

import re
from enum import IntEnum
from functools import cache


class Event(IntEnum):
    POLL = 0
    ARRIVE = 1
    BARRIER = 2
    CLUSTER_ARRIVE = 3
    CLUSTER_WAIT = 4
    WARPGROUP_MMA = 5
    TENSOR_MMA = 6
    COMMIT = 7
    BULK_LOAD = 8
    BULK_STORE = 9
    ARRIVE_AFTER_COPIES = 10
    REMOTE_STORE = 11
    CANCEL = 12
    AWAIT_LAUNCHES = 13


class Work(IntEnum):
    MULTIPLY = 0
    ADD = 1
    EXTREME = 2
    SELECT = 3
    SPECIAL = 4
    CONVERT = 5
    SHUFFLE = 6
    SHARED_WORD = 7
    GLOBAL_WORD = 8
    TENSOR_WORD = 9
    WARP_MMA = 10
    SETUP = 11
    INTEGER = 12


_EVENTS = {
    Event.POLL: (r"mbarrier\.(try|test)_wait", r"SYNCS\.PHASECHK"),
    Event.ARRIVE: (r"mbarrier\.(arrive|expect_tx|complete_tx)", r"SYNCS\.ARRIVE"),
    Event.BARRIER: (r"bar(rier)?\.(cta\.)?(sync|arrive|red)", r"BAR\b"),
    Event.CLUSTER_ARRIVE: (r"barrier\.cluster\.arrive", r"UCGABAR_ARV"),
    Event.CLUSTER_WAIT: (r"barrier\.cluster\.wait", r"UCGABAR_WAIT"),
    Event.WARPGROUP_MMA: (r"wgmma\.mma_async", r"[HQI]GMMA"),
    Event.TENSOR_MMA: (r"tcgen05\.mma", r"UTC\w*MMA"),
    Event.COMMIT: (r"tcgen05\.commit", r"UTCBAR"),
    Event.BULK_LOAD: (r"cp\.(reduce\.)?async\.bulk.*mbarrier", r"UTMALDG|UBLK(CP|RED)\.S"),
    Event.BULK_STORE: (r"cp\.(reduce\.)?async\.bulk.*\.bulk_group", r"UTMASTG|UTMAREDG|UBLK(CP|RED)\.G"),
    Event.ARRIVE_AFTER_COPIES: (r"cp\.async\.mbarrier", r"ARRIVES"),
    Event.REMOTE_STORE: (r"(st|red)\.async", r"STAS|REDAS"),
    Event.CANCEL: (r"clusterlaunchcontrol\.try_cancel", r"UGETNEXTWORKID"),
    Event.AWAIT_LAUNCHES: (r"griddepcontrol\.wait", r"ACQBULK"),
}
_WORK = {
    Work.MULTIPLY: (r"mul\.(\w+\.)*f32", r"FMUL"),
    Work.ADD: (r"(add|sub|fma|mad)\.(\w+\.)*f32", r"FADD|FFMA"),
    Work.EXTREME: (r"(max|min)\.(\w+\.)*f32", r"FMNMX"),
    Work.SELECT: (r"selp", r"F?SEL\b"),
    Work.SPECIAL: (r"ex2|lg2|rcp|r?sqrt|tanh|sin|cos|div|rem", r"MUFU"),
    Work.CONVERT: (r"cvt\..*x2\.|cvt\.r\w+\.(\w+\.)*b?f16\.f32", r"F2FP|F2F\b"),
    Work.SHUFFLE: (r"shfl\.sync\.(bfly|up|down)", r"SHFL\.(BFLY|UP|DOWN)"),
    Work.SHARED_WORD: (r"(ld|st)\..*shared|(ld|st)matrix", r"(LD|ST)SM?\b"),
    Work.GLOBAL_WORD: (r"(ld|st|atom|red)\..*global|cp\.async\.c[ag]", r"(LD|ST|ATOM|RED)G\b|LDGSTS"),
    Work.TENSOR_WORD: (r"tcgen05\.(ld|st)\b", r"(LD|ST)TM"),
    Work.WARP_MMA: (r"mma\.", r"[HIQD]MMA"),
    Work.SETUP: (r"mbarrier\.init|setmaxnreg|prefetch\.|nanosleep", r"SYNCS\.EXCH|USETMAXREG|UTMACCTL\.PF|NANOSLEEP$"),
    Work.INTEGER: (
        r"(add|sub|mul|mad|and|or|xor|shl|shr|shf|prmt|lop3|min|max)\.",
        r"U?(IADD|LOP|SHF|LEA|PRMT)|VIADD|V?IMNMX|U?IMAD(?!\.MOV)",
    ),
}


@cache
def event_of(opcode: str) -> Event | None:
    """PTX is in lower case and SASS in upper, so one function serves both."""
    return next((event for event, patterns in _EVENTS.items() if re.match("|".join(patterns), opcode)), None)


@cache
def ends_stretch(opcode: str) -> bool:
    """Whether it is a wait. ptxas moves little work across one."""
    event = event_of(opcode)
    return event in (Event.POLL, Event.AWAIT_LAUNCHES) or (
        event is Event.BARRIER and not re.search(r"\.(arrive|ARV)", opcode)
    )


@cache
def words_of(opcode: str) -> int:
    """The 32-bit registers that a load or a store moves for each thread."""
    if repeats := re.search(r"\.x(\d+)|^..SM\..*\.([24])$", opcode):
        shape = re.search(r"\.16(?:x|dp)(128|256)b", opcode)
        return int(repeats[1] or repeats[2]) * (int(shape[1]) // 64 if shape else 1)
    if reduced := re.match(r"(?:RED|ATOM)G.*F(16|32)x(\d)", opcode):
        return int(reduced[1]) * int(reduced[2]) // 32
    vector, bits = re.search(r"\.v(\d)", opcode), re.search(r"\.[bfsu]?(64|128|256)\b", opcode)
    if opcode.startswith("cp.async"):
        return 4
    return (int(vector[1]) if vector else 1) * (int(bits[1]) // 32 if bits else 1)


@cache
def work_of(opcode: str) -> tuple[Work, int] | None:
    """The kind of work that an instruction is, and how much of it."""
    work = next((work for work, patterns in _WORK.items() if re.match("|".join(patterns), opcode)), None)
    if work is None:
        return None
    if work in (Work.SHARED_WORD, Work.GLOBAL_WORD, Work.TENSOR_WORD):
        return work, words_of(opcode)
    return work, 2 if re.search(r"\.f32x2|^F[A-Z]{3}2|^FMNMX3", opcode) else 1
