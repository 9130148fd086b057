"""Writes a workload that `rows` reads back."""

import csv
import json
import warnings
from collections.abc import Mapping
from pathlib import Path

from fmhatune.host.paths import replacing
from fmhatune.operations import flops_of
from fmhatune.workload.rows import MAX_ROWS
from fmhatune_kernels.problem import FIELDS, Problem


def write_workload(path: Path, counts: Mapping[Problem, int]) -> None:
    """Gives each problem a row, with its count as the weight. Those that do most work come first."""
    problems = sorted(counts, key=lambda problem: counts[problem] * flops_of(problem), reverse=True)
    if len(problems) > MAX_ROWS:
        warnings.warn(f"{path} has only the {MAX_ROWS:,} heaviest of {len(problems):,} problems", stacklevel=2)
    rows = [{**problem.words(), "weight": counts[problem]} for problem in problems[:MAX_ROWS]]
    entries = [json.dumps({**problem.to_json(), "weight": counts[problem]}) for problem in problems[:MAX_ROWS]]
    with replacing(path) as scratch, scratch.open("w", newline="") as file:
        if path.suffix.lower() == ".json":
            file.write("[\n" + ",\n".join(entries) + "\n]\n")
        elif path.suffix.lower() == ".jsonl":
            file.write("\n".join(entries) + "\n")
        else:
            writer = csv.DictWriter(file, [name for name in (*FIELDS, "weight") if any(name in row for row in rows)])
            writer.writeheader()
            writer.writerows(rows)
