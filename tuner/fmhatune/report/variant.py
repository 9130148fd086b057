"""One variant: what it is, how it ran, and how to run it again."""

import json
import shlex
from dataclasses import asdict
from typing import Any

import pandas

from fmhatune.catalog.families import current_family
from fmhatune.catalog.space import spell
from fmhatune.records import Result, Timing
from fmhatune.report.overview import speed
from fmhatune.report.parts import SPEED, Figure, Kind, Section, axis, figure, marker
from fmhatune_kernels.family import Illegal


def _facts(kind: Kind, result: Result, timing: Timing | None) -> pandas.DataFrame:
    facts = {
        "status": f"{result.status} ({result.evidence})",
        "detail": result.detail,
        SPEED[kind]: speed(result),
        "time (us)": result.time_us,
        "relative error": result.rel_error,
        **asdict(result.resources),
        "joules a call": result.standing and result.standing.joules,
        "over the default": result.standing and result.standing.gain,
        "throttled by": ", ".join(timing.throttle_reasons) or None if timing else None,
    }
    rows = [(n, f"{v:.4g}" if isinstance(v, float) else str(v)) for n, v in facts.items() if v is not None]
    return pandas.DataFrame(rows, columns=["result", "value"])


def _samples(kind: Kind, timing: Timing) -> list[Figure]:
    series: dict[tuple[str, str], Any] = {
        ("round", "time (us)"): timing.samples_us,
        ("reading", "SM clock (MHz)"): timing.sm_clock_mhz,
        ("reading", "power (W)"): timing.power_w,
    }
    line = {"type": "scatter", "mode": "markers", "marker": marker(kind, size=5)}
    return [figure([{**line, "y": ys}], axis(x), axis(y), height=240) for (x, y), ys in series.items() if ys]


def _memory_maps(result: Result) -> list[Figure]:
    """Figures of a variant's shared and tensor memory, if its plan names its regions, as the Blackwell one does."""
    study = result.study
    if study.family or (family := current_family(study.arch, study.source_hash)) is None:
        return []
    try:
        plan = family.plan(study.problem.spec, result.config)
    except (Illegal, TypeError):
        return []
    maps = []
    for name, title, size in (("tmem", "tensor memory (columns)", 512), ("smem", "shared memory (bytes)", 232_448)):
        spans = [(r.name, r.start + n * r.pitch, r.size) for r in getattr(plan, name, ()) for n in range(r.copies)]
        box = {"type": "bar", "orientation": "h", "y": [""], "marker": {"line": {"color": "white", "width": 1}}}
        traces = [{**box, "name": n, "text": n, "base": [start], "x": [width]} for n, start, width in spans]
        layout = {"height": 150, "barmode": "overlay", "showlegend": False}
        maps += [figure(traces, axis(title, range=[0, size]), axis(), **layout)] if traces else []
    return maps


def _commands(result: Result) -> str:
    study, flags = result.study, ["--arch", result.study.arch]
    for name, word in study.problem.words().items():
        flag = f"--{name.replace('_', '-')}"
        flags += [flag] if word == "true" else [] if word == "false" else [flag, word]
    flags += ["--family", f"{study.family}.py"] if study.family else []
    given = shlex.join([*flags, "--config", json.dumps(dict(result.config), separators=(",", ":"))])
    profile = "ncu --set full --kernel-name regex:attention --launch-count 1"
    return f"tune check {given}\n\ntune bench {given}\n\n{profile} tune check {given}"


def variant(kind: Kind, result: Result, timing: Timing | None) -> list[Section]:
    config = pandas.DataFrame(
        [(name, spell(value)) for name, value in result.config.items()], columns=["knob", "value"]
    )
    figures = (_samples(kind, timing) if timing else []) + _memory_maps(result)
    return [
        Section("One variant", "", figures, [config, _facts(kind, result, timing)]),
        Section("To check, time and profile it", code=_commands(result)),
    ]
