"""One variant: what it is, how it ran, and how to run it again."""

import statistics
from typing import Any

import pandas

from fmhatune.catalog.families import built_in_family
from fmhatune.estimate.explanation import Explanation
from fmhatune.records import Result, Timing
from fmhatune.report import commands, names, why
from fmhatune.report.answer import speed_fact
from fmhatune.report.contest import Contest
from fmhatune.report.glossary import config_table
from fmhatune.report.parts import (
    Fact,
    Figure,
    Section,
    Trace,
    axis,
    counted,
    counting_axis,
    figure,
    knobs,
    marker,
    rows_axis,
)
from fmhatune.report.problem import source_of
from fmhatune_kernels.family import Illegal

_FEWEST_SAMPLES = 6
# For each memory that a plan may map: its name, its unit, how many of the plan's units that is, and the memory's size.
_MEMORIES = {"tmem": ("tensor memory", "columns", 1, 512), "smem": ("shared memory", "KiB", 1024, 227)}
_REGION = "#4f7cac"


def _details(contest: Contest, result: Result, timing: Timing | None) -> pandas.DataFrame:
    scale, final, took = contest.scale, result.standing, result.resources
    details: dict[str, Any] = {
        "status": f"{result.status} ({result.evidence})",
        "detail": result.detail,
        scale.label: (speed := scale.speed(result)) and f"{speed:.1f}",
        "time (µs)": result.time_us and f"{result.time_us:.1f}",
        "relative error": result.rel_error,
        "shared memory (bytes)": took.smem_bytes or None,
        "tensor memory (columns)": took.tmem_columns or None,
        "registers of a thread": took.registers,
        "spills (bytes)": took.spill_bytes,
        "joules a call": final and final.joules,
        "speed over the default config's": final and final.gain,
    }
    if result.raw_time_us:
        details["raw reading of its trial"] = f"{result.raw_time_us:.1f} µs, with the card's drift still in it"
    if timing:
        details["rounds"] = len(timing.samples_us)
        details["median SM clock (MHz)"] = round(statistics.median(timing.sm_clock_mhz or [0])) or None
        details["median power (W)"] = round(statistics.median(timing.power_w or [0])) or None
        details["throttled by"] = ", ".join(timing.throttle_reasons) or None
    rows = [(n, f"{v:.4g}" if isinstance(v, float) else str(v)) for n, v in details.items() if v is not None]
    return pandas.DataFrame(rows, columns=["result", "value"])


def _samples(contest: Contest, timing: Timing) -> list[Figure]:
    series: dict[tuple[str, str], Any] = {
        ("round", "raw time (µs)"): timing.samples_us,
        ("reading", "SM clock (MHz)"): timing.sm_clock_mhz,
        ("reading", "power (W)"): timing.power_w,
    }
    dots = {"type": "scatter", "mode": "markers", "x0": 1, "marker": marker(contest.scale.kind, size=5)}
    return [
        figure([{**dots, "y": [round(each, 2) for each in ys]}], counting_axis(x, len(ys)), axis(y), height=190)
        for (x, y), ys in series.items()
        if len(ys) >= _FEWEST_SAMPLES
    ]


def _plan(result: Result) -> object:
    """Today's plan for the variant, if it takes the memory that the variant took."""
    study, took = result.study, result.resources
    family = None if study.family else built_in_family(study.arch, result.generator)
    try:
        plan = family.plan(study.problem.spec, result.config) if family else None
    except (Illegal, TypeError, KeyError):
        return None
    return plan if plan and (plan.smem_bytes, plan.tmem_columns) == (took.smem_bytes, took.tmem_columns) else None


def _memory_map(regions: list[Any], name: str, unit: str, per_unit: int, capacity: int) -> Figure:
    """A row for each region, so that even one of a few bytes has a label that can be read."""

    def label(region: Any) -> str:
        size = f"{region.size / per_unit:g} {unit}" if region.size >= per_unit else f"{region.size} bytes"
        times = f"{region.copies} \N{MULTIPLICATION SIGN} " if region.copies > 1 else ""
        return f"{region.name}: {times}{size}"

    copies = [(region, region.start + copy * region.pitch) for region in regions for copy in range(region.copies)]
    trace: Trace = {"type": "bar", "orientation": "h", "y": [label(region) for region, _ in copies], "hoverinfo": "y"}
    trace |= {"base": [start / per_unit for _, start in copies]}
    trace |= {"x": [max(region.size / per_unit, capacity / 150) for region, _ in copies]}
    trace |= {"marker": {"color": _REGION, "line": {"color": "white", "width": 1}}}
    across = axis(f"{name} ({unit})", range=[0, capacity * 1.01], dtick=64 if capacity % 64 == 0 else 32)
    return figure([trace], across, rows_axis(), barmode="overlay", height=72 + 24 * len(regions))


def _memory_maps(result: Result) -> list[Section]:
    """A variant's shared and tensor memory, if its plan names its regions, as the Blackwell ones do."""
    plan = _plan(result)
    used = {name: [region for region in getattr(plan, name, ()) if region.copies] for name in _MEMORIES}
    maps = [_memory_map(regions, *_MEMORIES[name]) for name, regions in used.items() if regions]
    note = "P has no buffer of its own: it overwrites part of S." if getattr(plan, "p_in_s", False) else ""
    return [Section("Where its buffers lie", note, maps, anchor="memory")] if maps else []


def _standing(contest: Contest, result: Result) -> list[Fact]:
    if result.status != "ok":
        return [Fact("Failed", result.status, notes=(result.detail or "",))]
    own_us, best_us = map(contest.scale.time_us, (result, contest.best))
    notes = [f"{best_us / own_us:.1%} of the best's speed"] if own_us and best_us and result is not contest.best else []
    notes.append(f"From the {source_of(contest, result)}")
    notes += ["A trial is too short for an interval"] if result.time_us and not result.finalist else []
    rank = Fact("Rank", str(contest.ranks[result.id]), f"of {len(contest.passed)}", tuple(notes))
    return [speed_fact("Speed", contest.scale, result), rank]


def variant(contest: Contest, result: Result, timing: Timing | None, explanation: Explanation | None) -> list[Section]:
    differences = contest.unlike_the_best(result)
    note = f"For {names.short_name(result.study.problem)}."
    if contest.passed and result is not contest.best:
        note += f" It differs from the best in {counted(len(differences), 'knob')}: {knobs(differences)}"
    tables, facts = [config_table(result), _details(contest, result, timing)], _standing(contest, result)
    figures = _samples(contest, timing) if timing else []
    return [
        Section("One variant", note, figures, tables, anchor="variant", facts=facts, config=result.config),
        *([why.section(result, explanation, contest.db)] if result.status == "ok" else []),
        *_memory_maps(result),
        Section("To check, time and profile it", anchor="run", commands=commands.for_variant(result, contest.db)),
    ]
