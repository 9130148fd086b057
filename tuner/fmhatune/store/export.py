"""The best configs as versioned JSON, with a table for each kind of kernel. export.schema.json describes it."""

import itertools
import json
import math
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import fmhatune
from fmhatune.build.cache import sha256
from fmhatune.build.supply import Supply
from fmhatune.errors import UsageError
from fmhatune.paths import followed, replacing, require_writable
from fmhatune.records import Result, Study, Variant, config_key
from fmhatune.store.cover import cover, regrets, untuned
from fmhatune.store.listing import Passed, passed
from fmhatune.store.results import Store
from fmhatune.table import FORMAT, VERSION, read_table
from fmhatune_kernels.problem import Problem, Spec

_ESTIMATES = "Checked in the emulator and ranked by an estimate. Nothing here was timed on a GPU."
# The more shapes were tuned, the less forecasts between them add. Past so many, an export's tables share a budget.
_MANY_PROBLEMS, _MOST_ESTIMATES = 100, 5_000


def _source(result: Result) -> dict[str, str]:
    return {"source_hash": result.study.source_hash, "dsl_version": result.study.dsl_version}


def of_one_source(best: Sequence[Result]) -> list[Result]:
    """An export speaks for one build of the kernels: the present one, if any result is of that."""
    source = _source(min(best, key=lambda result: bool(result.stale)))
    return [result for result in best if _source(result) == source]


def _table(best: Sequence[Result], trials: Mapping[Study, list[Passed]], most_estimates: int | None) -> dict[str, Any]:
    shapes = [regrets(result, trials[result.study]) for result in best]
    by_problem = {result.study.problem: shape for result, shape in zip(best, shapes, strict=True)}
    keys = cover(shapes, untuned(best[0].study, by_problem, most_estimates))
    entries = []
    for result, shape in zip(best, shapes, strict=True):
        regret, index = min((shape.get(key, math.inf), index) for index, key in enumerate(keys))
        of_best = [round(1 / shape[key], 4) if key in shape else None for key in keys]
        speed = {"tflops": result.tflops and result.tflops / regret, "of_best": of_best}
        entries.append({"problem": result.study.problem.to_json(), "config": index, **speed})
    chosen = [{"config": json.loads(key), "kernel": None} for key in keys]
    return {"spec": asdict(best[0].study.problem.spec), "configs": chosen, "default": 0, "shapes": entries}


def document(store: Store, best: Sequence[Result]) -> dict[str, Any]:
    first, by_spec = best[0], dict[Spec, list[Result]]()
    for result in best:
        by_spec.setdefault(result.study.problem.spec, []).append(result)
    trials = passed(store, [result.study for result in best])
    most_estimates = _MOST_ESTIMATES // len(by_spec) if len(best) > _MANY_PROBLEMS else None
    with store.database.decoding():
        tables = [_table(results, trials, most_estimates) for results in by_spec.values()]
    return {
        "format": FORMAT,
        "version": VERSION,
        **{name: getattr(first.study, name) for name in ("arch", "gpu", "driver", "family")},
        **_source(first),
        "fmhatune_version": fmhatune.__version__,
        "cpu": None,
        "evidence": first.evidence,
        "note": None if first.evidence == "measured" else _ESTIMATES,
        "tables": tables,
        "results": [result.to_json() for result in best],
    }


def add_kernels(export: dict[str, Any], supply: Supply, path: Path) -> None:
    """Puts the very code that was checked in a folder beside `path`. Named by its hash, it harms no earlier export."""
    require_writable(path)
    path = followed(path)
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


def _loss(path: Path, export: dict[str, Any]) -> str | None:
    """What the table in `path` has that `export` lacks, in words. None if nothing, or if the file is no table."""
    if not (path.is_file() and FORMAT.encode() in path.read_bytes().replace(b"\0", b"")):  # UTF-16 is read too.
        return None
    try:
        old = read_table(path)
    except UsageError:
        return "the old table cannot be read"
    if (old.arch, old.gpu, old.family) != (export["arch"], export["gpu"], export["family"]):
        return (
            f"the old table is for another card or family ({', '.join(filter(None, [old.gpu, old.arch, old.family]))})"
        )
    problems = {problem for kind in old.kinds.values() for problem in kind.winners}
    if dropped := problems - {Problem(**result["problem"]) for result in export["results"]}:
        return f"the new table drops {len(dropped)} of the {len(problems)} problem(s) of the old one"
    if old.cpu and old.cpu != export["cpu"]:
        return "the new table drops the kernels of the old one"
    return None


def _keep(path: Path) -> Path:
    """Copies a table to a new name in its folder, where its kernels are. Only `*.json` counts as a shipped table."""
    content = path.read_bytes()
    names = (path.with_name(f"{path.name}.{number}.old") for number in itertools.count(1))
    while True:
        with suppress(FileExistsError), (kept := next(names)).open("xb") as file:
            shutil.copymode(path, kept)
            file.write(content)
            return kept


def write(path: Path, export: dict[str, Any]) -> str | None:
    """Writes an export. If that would lose part of the table in `path`, keeps it and returns a line that says so."""
    remark = None
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(export, indent=2) + "\n", encoding="utf-8")
        if loss := _loss(path, export):
            remark = f"{loss}, so the old file is kept as {_keep(followed(path) if path.is_symlink() else path)}"
    return remark
