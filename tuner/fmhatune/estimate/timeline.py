"""A few steps from the middle of a modelled launch, small enough to store and to draw."""

from fmhatune.emulator import clock
from fmhatune.emulator.clock.chain import role_names
from fmhatune.estimate.explanation import Span

_STEPS = 3
_UNITS = ("tensor cores", "TMA 0", "TMA 1")
_SHORTEST = 1 / 1000  # of the whole. A shorter span would not show.


def _tracks(timing: clock.Timing) -> dict[str, str]:
    """By its name in the trace, the name of each track that is kept: one warp of each role, and the units."""
    roles = role_names(timing)[: timing.setting.warps_per_cta]
    of_cta = " of CTA 0" * (timing.setting.resident > 1)
    return {f"warp {roles.index(role)}{of_cta}": role for role in roles} | {unit: unit for unit in _UNITS}


def short_timeline(timing: clock.Timing) -> list[Span]:
    """The spans track by track, in cycles from the start of the first step shown."""
    warp = timing.steps[0][0]
    steps = [step for step in timing.steps if step[0] == warp]
    first = steps[len(steps) // 3][1]
    length = max(min(round(_STEPS * timing.cycles_per_step), steps[-1][2] - first), 1)
    events = list(clock.trace_events(timing, "", 1))
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    kept = _tracks(timing)
    spans: dict[str, list[Span]] = {track: [] for track in kept.values()}
    for event in events:
        if event["ph"] == "X" and (track := kept.get(names[event["tid"]])):
            start = round(event["ts"] * timing.setting.machine.mhz) - first
            start, end = max(start, 0), min(start + event["args"]["cycles"], length)
            if end - start > length * _SHORTEST:
                spans[track].append(Span(track, event["name"], start, end))
    return [span for track in spans.values() for span in track]
