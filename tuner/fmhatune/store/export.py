"""The best configs as versioned JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fmhatune.paths import replacing
from fmhatune.records import Result

FORMAT, VERSION = "fmhatune-configs", 1
_ESTIMATES = "Checked in the emulator and ranked by an estimate. Nothing here was timed on a GPU."


def document(best: Sequence[Result]) -> dict[str, Any]:
    first = best[0]
    return {
        "format": FORMAT,
        "version": VERSION,
        "arch": first.study.arch,
        "gpu": first.study.gpu,
        "evidence": first.evidence,
        "note": None if first.evidence == "measured" else _ESTIMATES,
        "results": [result.to_json() for result in best],
    }


def default_path(best: Sequence[Result], whole: bool) -> Path:
    """An export of some problems never takes the name of the card's whole one."""
    study = best[0].study
    name = study.gpu.removeprefix("NVIDIA ") if study.gpu else f"{study.arch} estimated"
    name += f" {study.family or ''}"
    if not whole:
        name += f" {study.problem}".replace("=", "").replace("_", "") + (
            f" and {len(best) - 1} more" if best[1:] else ""
        )
    return Path("configs", re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") + ".json")


def write(path: Path, best: Sequence[Result]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(document(best), indent=2) + "\n", encoding="utf-8")
