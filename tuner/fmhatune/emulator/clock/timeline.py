"""A simulated SM's warps and units as events of the Trace Event format, which Perfetto opens."""

from collections.abc import Iterator
from typing import Any

from fmhatune.emulator.clock.chain import role_names
from fmhatune.emulator.clock.simulator import NO_UNIT, Action, Unit
from fmhatune.emulator.clock.timing import Timing

_UNIT_TRACKS = 1000  # They are numbered from here, after the warps'.
_MOST_SPANS = 200_000
_CAUSES = {
    Action.WARPGROUP_MMA: "the tensor cores",
    Action.TENSOR_MMA: "the tensor cores",
    Action.COMMIT: "the tensor cores",
    Action.BULK_LOAD: "a load",
    Action.SIGNAL_AFTER_COPIES: "a load",
    Action.BULK_STORE: "a store",
}

TraceEvent = dict[str, Any]


def trace_events(timing: Timing, name: str, process: int) -> Iterator[TraceEvent]:
    """A track for each warp of the SM, on which it runs or waits, and tracks for the tensor cores and for TMA.

    The format has no cycles, so its times are microseconds at the model's clock. Each event also gives its cycles.
    """
    sample, setting, names = timing.sample, timing.setting, role_names(timing)
    simulation, code, per_cta = sample.simulation, setting.flow.code, setting.warps_per_cta
    tracks: dict[int, str] = {}

    def span(track: int, label: str, start: int, end: int, event: int | None = None) -> TraceEvent:
        details: dict[str, Any] = {"cycles": end - start}
        if event is not None and event < len(code):
            details |= {"instruction": code[event].opcode, "ptx_line": code[event].line}
        times = {"ts": start / setting.machine.mhz, "dur": (end - start) / setting.machine.mhz}
        return {"ph": "X", "pid": process, "tid": track, "name": label, **times, "args": details}

    places: list[int] = []  # When each of the SM's places for a CTA is free again.
    track_of, running_since = {}, {}
    for cluster, (start, end) in enumerate(zip(simulation.cluster_starts, simulation.cluster_ends, strict=True)):
        place = next((place for place, free in enumerate(places) if 0 <= free <= start), len(places))
        places[place : place + 1] = [end]
        for index in range(per_cta):
            warp = cluster * sample.warps_per_cluster + index
            track_of[warp], running_since[warp] = place * per_cta + index, int(start)
            tracks[track_of[warp]] = f"warp {index}" + f" of CTA {place}" * (setting.resident > 1)

    copies: list[int] = []  # When each track of TMA is free again.
    spans = simulation.spans[simulation.spans["start"].argsort(kind="stable")]
    fields = ["start", "end", "warp", "event", "cause_warp", "cause_action", "unit"]
    for start, end, warp, event, cause_warp, action, unit in spans[:_MOST_SPANS][fields].tolist():
        if warp not in track_of:
            continue
        if unit == Unit.TENSOR:
            tracks[_UNIT_TRACKS] = "tensor cores"
            yield span(_UNIT_TRACKS, f"MMA of {names[warp]}", start, end, event)
        elif unit != NO_UNIT:
            lane = next((lane for lane, free in enumerate(copies) if free <= start), len(copies))
            copies[lane : lane + 1] = [end]
            tracks[_UNIT_TRACKS + 1 + lane] = f"TMA {lane}"
            yield span(_UNIT_TRACKS + 1 + lane, "store" if action == Action.BULK_STORE else "load", start, end, event)
        elif end > running_since[warp]:
            if start > running_since[warp]:
                yield span(track_of[warp], "runs", running_since[warp], start)
            label = f"waits for {_CAUSES.get(action) or names[cause_warp]}"
            yield span(track_of[warp], label, max(start, running_since[warp]), end, event)
            running_since[warp] = end
    for warp, since in running_since.items():
        end = int(simulation.route_ends[warp].max(initial=0))
        if end > since and len(spans) <= _MOST_SPANS:
            yield span(track_of[warp], "runs", since, end)

    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{name} (modelled)"}}
    for track, label in tracks.items():
        yield {"ph": "M", "pid": process, "tid": track, "name": "thread_name", "args": {"name": label}}
        yield {"ph": "M", "pid": process, "tid": track, "name": "thread_sort_index", "args": {"sort_index": track}}
