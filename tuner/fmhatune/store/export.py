"""The best configs as versioned JSON, with a table for each kind of kernel. export.schema.json describes it."""

import json
import math
import platform
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import fmhatune
from fmhatune.build.cache import sha256
from fmhatune.build.supply import Supply
from fmhatune.errors import UsageError
from fmhatune.paths import replacing, require_writable
from fmhatune.records import Result, Variant, config_key
from fmhatune.store.cover import cover, regrets, untuned
from fmhatune.store.results import Store
from fmhatune.table import FORMAT, VERSION
from fmhatune_kernels.problem import Spec

_ESTIMATES = "Checked in the emulator and ranked by an estimate. Nothing here was timed on a GPU."


def _source(result: Result) -> dict[str, str]:
    return {"source_hash": result.study.source_hash, "dsl_version": result.study.dsl_version}


def of_one_source(best: Sequence[Result]) -> list[Result]:
    """An export speaks for one build of the kernels: the present one, if any result is of that."""
    source = _source(min(best, key=lambda result: bool(result.stale)))
    return [result for result in best if _source(result) == source]


def _table(store: Store, best: Sequence[Result]) -> dict[str, Any]:
    histories = [store.history(result.study) for result in best]
    shapes = [regrets(result, trials) for result, trials in zip(best, histories, strict=True)]
    configs = {config_key(trial.config): dict(trial.config) for trials in histories for trial in trials}
    by_problem = {result.study.problem: shape for result, shape in zip(best, shapes, strict=True)}
    keys = cover(shapes, untuned(best[0].study, by_problem, configs))
    entries = []
    for result, shape in zip(best, shapes, strict=True):
        regret, index = min((shape.get(key, math.inf), index) for index, key in enumerate(keys))
        of_best = [round(1 / shape[key], 4) if key in shape else None for key in keys]
        speed = {"tflops": result.tflops and result.tflops / regret, "of_best": of_best}
        entries.append({"problem": result.study.problem.to_json(), "config": index, **speed})
    chosen = [{"config": configs[key], "kernel": None} for key in keys]
    return {"spec": asdict(best[0].study.problem.spec), "configs": chosen, "default": 0, "shapes": entries}


def document(store: Store, best: Sequence[Result]) -> dict[str, Any]:
    first, by_spec = best[0], dict[Spec, list[Result]]()
    for result in best:
        by_spec.setdefault(result.study.problem.spec, []).append(result)
    return {
        "format": FORMAT,
        "version": VERSION,
        **{name: getattr(first.study, name) for name in ("arch", "gpu", "driver", "family")},
        **_source(first),
        "fmhatune_version": fmhatune.__version__,
        "cpu": None,
        "evidence": first.evidence,
        "note": None if first.evidence == "measured" else _ESTIMATES,
        "tables": [_table(store, results) for results in by_spec.values()],
        "results": [result.to_json() for result in best],
    }


def add_kernels(export: dict[str, Any], supply: Supply, path: Path) -> None:
    """Puts the very code that was checked in a folder beside `path`. Named by its hash, it harms no earlier export."""
    require_writable(path)
    arch = supply.resolve_arch(export["arch"])
    for name, here in (("source_hash", supply.source_hash(arch)), ("dsl_version", supply.dsl_version)):
        if export[name] != here:
            advice = "give the --bundle that they were tuned from, or tune again"
            raise UsageError(f"the results have {name} {export[name]}, and the kernels at hand {here}: {advice}")
    libraries = []
    for table in export["tables"]:
        for entry in table["configs"]:
            variant = Variant(arch, Spec(**table["spec"]), entry["config"])
            if not supply.offers(variant):
                raise UsageError(f"the bundle lacks a config for {variant.spec}: {config_key(variant.config)}")
            if (artifact := supply.fetch(variant)).error:
                raise UsageError(f"a kernel for {variant.spec} did not build: {artifact.error}")
            libraries.append((entry, artifact.folder / "kernel.so"))
    for entry, library in libraries:
        digest = sha256(library)
        entry["kernel"] = {"file": f"{path.stem}.kernels/{digest[:32]}.so", "sha256": digest}
        with replacing(path.parent / entry["kernel"]["file"]) as scratch:
            shutil.copyfile(library, scratch)
    export["cpu"] = platform.machine()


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


def write(path: Path, export: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(export, indent=2) + "\n", encoding="utf-8")
