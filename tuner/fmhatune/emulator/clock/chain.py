"""Why a step takes as long as it does: the chain of work and waits in which each link waits for the one before."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fmhatune.emulator.clock.simulator import NO_UNIT, Action
from fmhatune.emulator.clock.timing import Timing

_MOST_STEPS = 64
_LEAST_SHARE = 0.01
_SERVES = {
    Action.WARPGROUP_MMA: "tensor",
    Action.TENSOR_MMA: "tensor",
    Action.COMMIT: "tensor",
    Action.BULK_LOAD: "copy",
    Action.BULK_STORE: "copy",
    Action.SIGNAL_AFTER_COPIES: "copy",
}


class Link(NamedTuple):
    """A part of a step. `what` is "run" for the warps' own instructions, or what they then wait for: "tensor", "copy"
    or "signal". `line` is that of the PTX instruction with which most of that ends.
    """

    warps: str
    what: str
    line: int
    cycles: float


class Wait(NamedTuple):
    start: int
    end: int
    cause_issued: int
    cause_warp: int
    cause_event: int
    cause_action: int


def role_names(timing: Timing) -> list[str]:
    """For each simulated warp, the warps of its warpgroup that run the same code, as in "warps 4-7"."""
    routes, size = timing.sample.routes, timing.sample.warps_per_cluster
    per_cta = timing.setting.warps_per_cta
    work = [
        Counter(route.stretch.events for route in routes[warp]).most_common(1) if routes[warp] else []
        for warp in range(size)
    ]
    usual = [each[0][0] if each else None for each in work]
    names = []
    for warp in range(size):
        cta, index = divmod(warp, per_cta)
        group = range(index - index % 4, min(index - index % 4 + 4, per_cta))
        alike = [other for other in group if usual[cta * per_cta + other] == usual[warp]]
        together = len(alike) > 1 and alike[-1] - alike[0] == len(alike) - 1
        names.append(f"warps {alike[0]}-{alike[-1]}" if together else f"warp {index}")
    return names * len(timing.sample.cut_short)


def _waits(timing: Timing) -> dict[int, list[Wait]]:
    """Each warp's, in the order of their ends."""
    spans = timing.sample.simulation.spans
    spans = spans[spans["unit"] == NO_UNIT]
    waits = defaultdict(list)
    for warp, *fields in spans[spans["end"].argsort(kind="stable")][["warp", *Wait._fields]].tolist():
        waits[warp].append(Wait(*fields))
    return waits


def _walk_back(waits: dict[int, list[Wait]], warp: int, time: int, until: int) -> Iterator[tuple[int, str, int, int]]:
    """The links from `time` back to `until`: whose each is, what it is, the event that ends its run, and its cycles."""
    event = None
    while time > until:
        own = waits.get(warp, [])
        index = bisect.bisect_right(own, time, key=lambda wait: wait.end)
        woken = own[index - 1] if index else None
        if event is not None:
            yield warp, "run", event, time - max(woken.end if woken else until, until)
        if woken is None or woken.end <= until:
            return
        what = _SERVES.get(Action(woken.cause_action), "signal")
        warp, event, time = woken.cause_warp, woken.cause_event, min(woken.cause_issued, woken.end - 1)
        yield warp, what, event, woken.end - max(time, until)


def _steady_run(timing: Timing) -> list[tuple[int, int, int]]:
    """The last steps of the longest unbroken run of them."""
    runs: list[list[tuple[int, int, int]]] = []
    for step in timing.steps:
        if runs and runs[-1][-1][0] == step[0] and runs[-1][-1][2] == step[1]:
            runs[-1].append(step)
        else:
            runs.append([step])
    return max(runs, key=len)[-_MOST_STEPS:]


def critical_chain(timing: Timing) -> list[Link]:
    """The links of a mean step, in their order. Their cycles add up to the step's, less links of under 1% of it."""
    steps, names, code = _steady_run(timing), role_names(timing), timing.setting.flow.code
    warp, start, end = steps[0][0], steps[0][1], steps[-1][2]
    lines: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for owner, what, event, length in _walk_back(_waits(timing), warp, end, start):
        lines[names[owner], what][code[event].line if event < len(code) else 0] += length
    total = sum(cycles.total() for cycles in lines.values())
    if not total:
        return [Link(names[warp], "run", 0, timing.cycles_per_step)]
    links = [
        Link(*key, cycles.most_common(1)[0][0], cycles.total() * timing.cycles_per_step / total)
        for key, cycles in reversed(lines.items())
    ]
    return [link for link in links if link.cycles >= _LEAST_SHARE * timing.cycles_per_step]
