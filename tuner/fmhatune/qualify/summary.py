"""A qualification's journal as Markdown, for the person who ran it and whoever is sent the archive."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fmhatune.catalog.space import spell
from fmhatune.qualify.problems import GRID, P_PATH
from fmhatune_kernels.problem import Problem

Entry = Mapping[str, Any]
_FAILURES_SHOWN = 30


def _quoted(text: object) -> str:
    """Another program's words, as code that cannot break a table."""
    return "`{}`".format(" ".join(str(text).replace("`", "'").replace("|", "/").split()))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [["" if cell is None else str(cell) for cell in row] for row in (headings, *rows)]
    if len(cells) == 1:
        return ["There is no result yet.", ""]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells] + [""]


def _title(fields: Entry) -> str:
    problem = Problem(**fields)
    return f"hd {problem.hd}, {problem.seq}{', causal' * problem.causal}{', packed' * problem.varlen}"


def _config(config: Entry) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in config.items())


def _in_grid_order(section: Entry) -> list[Entry]:
    return [section[str(problem)] for problem in GRID if str(problem) in section]


def _ratio(median: float, interval: Sequence[float]) -> str:
    return f"{median:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"


def _run(journal: Entry) -> list[str]:
    *earlier, run = journal["runs"].values()
    subject, cards = journal["subject"], run["cards"]
    lines = [
        f"# Qualification of {len(cards)} x {subject['gpu']} ({subject['arch']})",
        "",
        f"The run took {run['seconds']:.0f} of its {run['allowed_seconds']:.0f} s, and its state is: {run['ending']}.",
        f"The database has {journal['results']} results, from {len(earlier) + 1} run(s).",
        *(f"Card {number} failed: {_quoted(card['error'])}" for number, card in enumerate(cards) if card["error"]),
        *([f"Not used: {_quoted(run['unusable'])}"] if run["unusable"] else []),
        *([] if journal["export_is_current"] else ["The export is missing or behind: `tune export` makes one."]),
        "",
        *_table(["step", "state", "seconds"], [(s["name"], s["state"], s["seconds"]) for s in run["steps"]]),
    ]
    errors = [f"- In {step['name']}: {_quoted(error)}" for step in run["steps"] for error in step["errors"]]
    return lines + errors + [""] * bool(errors)


def _knobs(knobs: Entry) -> list[str]:
    if not knobs:
        return ["There is no result yet.", ""]
    named = {
        "Failed, and left out of what followed": knobs["left_out"],
        **{f"Left out for {spec} alone": values for spec, values in knobs["left_out_of"].items()},
        "Neither passed nor to blame": knobs["unproven"],
    }
    lines = [f"- {title}: {', '.join(values)}" for title, values in named.items() if values]
    return [f"- Passed the gate: {len(knobs['passed'])} values", *lines, ""]


def _cells(cells: Sequence[Entry]) -> list[str]:
    names = list(dict.fromkeys(peer["name"] for cell in cells for peer in cell["peers"]))
    rows, speedups = [], []
    for cell in cells:
        rates = {peer["name"]: f"{peer['tflops']:.0f}" if peer["tflops"] else peer["status"] for peer in cell["peers"]}
        better = min((peer for peer in cell["peers"] if peer["speedup"]), key=lambda p: p["speedup"], default=None)
        speedups += [better["speedup"]] if better else []
        ours = _title(cell["best"]["problem"]), cell["searched"] or "none", f"{cell['best']['tflops'] or 0:.0f}"
        versus = _ratio(better["speedup"], better["interval"]) if better else ""
        rows.append([*ours, *(rates.get(name, "") for name in names), versus])
    lines = _table(["problem", "search", "ours", *names, "over the best peer (95%)"], rows)
    if speedups:
        lines += [f"The geometric mean over {len(speedups)} cell(s) is {statistics.geometric_mean(speedups):.3f}.", ""]
    notes = {f"- {p['name']}: {_quoted(p['detail'])}": None for cell in cells for p in cell["peers"] if p["detail"]}
    winners = [f"- The best for {_title(c['best']['problem'])}: {_config(c['best']['config'])}" for c in cells[:1]]
    return [*lines, *notes, *winners, ""]


def _p_path(comparisons: Sequence[Entry]) -> list[str]:
    rows = []
    for found in comparisons:
        matched = {each["value"]: f"{each['time_ratio']:.3f} ({each['pairs']})" for each in found["matched"]}
        for best in found["bests"]:
            speed, ratio = f"{best['result']['tflops']:.0f}", _ratio(best["time_ratio"], best["interval"])
            about = _title(found["problem"]), found["answer"], best["value"], best["trials"]
            rows.append([*about, speed, ratio, matched.get(best["value"], "")])
    headings = ["problem", "answer", P_PATH, "trials", "TFLOP/s", "time over the best's (95%)", "in twins (pairs)"]
    return _table(headings, rows)


def _model(comparisons: Entry) -> list[str]:
    rows, errors = [], []
    for each in sorted(
        comparisons.values(), key=lambda each: (Problem(**each["problem"]).order, each["measured_cycles"])
    ):
        errors.append(each["modelled_cycles"] / each["measured_cycles"] - 1)
        cycles = each["measured_cycles"], each["modelled_cycles"]
        rows.append([_title(each["problem"]), f"{each['mhz']:.0f}", *cycles, f"{errors[-1]:+.1%}"])
    lines = _table(["a variant of", "MHz", "measured cycles", "modelled cycles", "error"], rows)
    if errors:
        sizes = list(map(abs, errors))
        lines += [f"The median error is {statistics.median(sizes):.1%}, and the worst {max(sizes):.1%}."]
        lines += [f"The model is of a card with {next(iter(comparisons.values()))['modelled_sms']} SMs.", ""]
    return lines


def _packed(packed: Entry) -> list[str]:
    rows = [(_title(each["problem"]), each["variants"], each["passed"]) for each in packed.values()]
    return _table(["problem", "variants", "passed"], sorted(rows))


def _failures(failures: Sequence[Entry]) -> list[str]:
    lines = []
    for failure in failures[:_FAILURES_SHOWN]:
        result, launch = failure["result"], failure["launch"]
        where = f"`{launch['folder']}` has the case '{launch['case']}'" if "case" in launch else None
        lines += [
            f"- {_title(result['problem'])}: {result['status']}: {_quoted(result['detail'])}",
            f"  - {_config(result['config'])}",
            f"  - {where or 'No launch folder: ' + _quoted(launch['error'])}",
        ]
    if more := failures[_FAILURES_SHOWN:]:
        lines.append(f"- {len(more)} more are in `qualify.json`.")
    return [*(lines or ["No variant failed."]), ""]


def _versions(journal: Entry) -> list[str]:
    run, subject = [*journal["runs"].values()][-1], journal["subject"]
    kernels = {"kernel source": subject["source_hash"], "kernels' DSL": subject["dsl_version"]}
    machine = {"driver": subject["driver"], "SMs": run["cards"][0]["sm_count"], "cpu": run["cpu"]}
    return _table(["of", "version"], [(k, v) for k, v in (machine | kernels | run["versions"]).items() if v])


def summary(journal: Entry) -> str:
    sections = {
        "Knob values": _knobs(journal["knobs"]),
        "Measured TFLOP/s, beside the peers": _cells(_in_grid_order(journal["cells"])),
        "The path of P": _p_path(_in_grid_order(journal["p_path"])),
        "The timing model against the card": _model(journal["model"]),
        "A small packed O at the start of an allocation": _packed(journal["packed"]),
        "Failures": _failures(journal["failures"]),
        "Versions": _versions(journal),
    }
    return "\n".join(
        [*_run(journal), *(line for title, lines in sections.items() for line in (f"## {title}", "", *lines))]
    )
