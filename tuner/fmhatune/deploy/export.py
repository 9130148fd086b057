"""The best configs as versioned JSON, with a table for each spec. export.schema.json describes it."""

import itertools
import json
import math
import platform
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import fmhatune
from fmhatune.build.artifact import Artifact
from fmhatune.build.cache import sha256
from fmhatune.build.provider import KernelProvider
from fmhatune.catalog.untuned import regime
from fmhatune.deploy.cover import Regrets, cover, proven_regrets, regrets, untuned
from fmhatune.deploy.table import FORMAT, read_table
from fmhatune.errors import UsageError
from fmhatune.host.paths import followed, replacing, require_writable
from fmhatune.records import Result, Study, Variant, config_key
from fmhatune.store.browse import studies
from fmhatune.store.choose import rivals_among
from fmhatune.store.listing import Passed, passed
from fmhatune.store.results import Store, about
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import signature_to_json

_ESTIMATES = "Checked in the emulator and ranked by an estimate. Nothing here was timed on a GPU."
# The more shapes were tuned, the less forecasts between them add. Past so many, an export's tables share a budget.
_MANY_PROBLEMS, _MOST_ESTIMATES = 100, 5_000


def of_one_source(best: Sequence[Result]) -> list[Result]:
    """The results that one export can hold: those of one build of each family, which is the present one if any result
    is of that.
    """
    current_first = sorted(best, key=lambda result: bool(result.stale))
    first, source_hashes = current_first[0], dict[str, str]()
    for result in current_first:
        if result.generator == first.generator or bool(result.stale) == bool(first.stale):
            source_hashes.setdefault(result.generator, result.study.source_hash)
    build = {(generator, source_hash, first.study.dsl_version) for generator, source_hash in source_hashes.items()}
    return [each for each in best if (each.generator, each.study.source_hash, each.study.dsl_version) in build]


def _rivals(store: Store, best: Sequence[Result]) -> dict[Study, list[Result]]:
    """The bests of the families that lost each problem. Their configs may still serve other shapes."""
    several_sources = len({study.source_hash for study in studies(store)}) > 1
    return rivals_among(store.bests(about([each.study.problem for each in best])) if several_sources else [], best)


def _table(best: Sequence[Result], trials: Mapping[Study, list[Passed]], most_estimates: int | None) -> dict[str, Any]:
    """A spec's table. Each regime has configs of its own, and its shapes give speeds only for those."""
    first, by_regime = best[0].study, defaultdict[str, list[Result]](list)
    for result in best:
        by_regime[regime(first.arch, first.family, result.study.problem)].append(result)
    keys, served, picks = list[str](), dict[Problem, Regrets](), dict[Problem, str]()
    for alike in by_regime.values():
        shapes = {each.study.problem: regrets(each, trials[each.study]) for each in alike}
        proven = {each.study.problem: proven_regrets(each, trials[each.study]) for each in alike}
        own = cover(list(proven.values()), untuned(first, shapes, most_estimates))
        picks |= {problem: min(own, key=lambda key: shape.get(key, math.inf)) for problem, shape in proven.items()}
        keys += [key for key in own if key not in keys]
        served |= {problem: {key: shape[key] for key in own if key in shape} for problem, shape in shapes.items()}
    entries = []
    for result in best:
        shape, pick = served[result.study.problem], picks[result.study.problem]
        regret, index = shape[pick], keys.index(pick)
        of_best = [round(1 / shape[key], 4) if key in shape else None for key in keys]
        rates = {
            name: rate and rate / regret for name, rate in (("tflops", result.tflops), ("gb_per_s", result.gb_per_s))
        }
        entries.append({"problem": result.study.problem.to_json(), "config": index, **rates, "of_best": of_best})
    chosen = [{"config": json.loads(key), "kernel": None} for key in keys]
    return {"spec": first.problem.spec.to_json(), "configs": chosen, "default": 0, "shapes": entries}


def _entries(arch: str, tables: Sequence[dict[str, Any]]) -> list[tuple[Variant, dict[str, Any]]]:
    """Each config of an export's tables, as a variant and as its entry there."""
    return [
        (Variant(arch, Spec(**table["spec"]), entry["config"]), entry) for table in tables for entry in table["configs"]
    ]


def document(store: Store, best: Sequence[Result]) -> dict[str, Any]:
    first, by_spec = best[0], dict[Spec, list[Result]]()
    for result in best:
        by_spec.setdefault(result.study.problem.spec, []).append(result)
    rivals = _rivals(store, best)
    everyone = of_one_source([*best, *itertools.chain.from_iterable(rivals.values())])
    of_study = passed(store, [result.study for result in everyone])
    trials = {
        study: [trial for each in (*(rival.study for rival in others), study) for trial in of_study.get(each, ())]
        for study, others in rivals.items()
    }
    source_hashes = {result.generator: result.study.source_hash for result in everyone}
    most_estimates = _MOST_ESTIMATES // len(by_spec) if len(best) > _MANY_PROBLEMS else None
    with store.database.decoding():
        tables = [_table(results, trials, most_estimates) for results in by_spec.values()]
    return {
        "format": FORMAT,
        "version": max(variant.format_version() for variant, _ in _entries(first.study.arch, tables)),
        **{name: getattr(first.study, name) for name in ("arch", "gpu", "driver", "family")},
        "source_hash": first.study.source_hash,
        **({"source_hashes": source_hashes} if len(source_hashes) > 1 else {}),
        "dsl_version": first.study.dsl_version,
        "fmhatune_version": fmhatune.__version__,
        "cpu": None,
        "evidence": first.evidence,
        "note": None if first.evidence == "measured" else _ESTIMATES,
        "tables": tables,
        "results": [result.to_json() for result in best],
    }


def _fetch(export: dict[str, Any], provider: KernelProvider, variant: Variant) -> Artifact:
    """The variant's kernel. It is refused unless it is the code that the export's results were measured with."""
    measured = export.get("source_hashes", {}).get(variant.generator, export["source_hash"])
    for name, theirs, here in (
        ("source_hash", measured, provider.source_hashes(variant.arch, variant.generator)),
        ("dsl_version", export["dsl_version"], (provider.dsl_version,)),
    ):
        if theirs not in here:
            advice = "give the --bundle that they were tuned from, or tune again"
            raise UsageError(f"the results have {name} {theirs}, and the kernels at hand {here[0]}: {advice}")
    if not provider.offers(variant):
        raise UsageError(f"the bundle lacks a config for {variant.spec}: {config_key(variant.config)}")
    if (artifact := provider.fetch(variant)).error:
        raise UsageError(f"a kernel for {variant.spec} did not build: {artifact.error}")
    return artifact


def add_kernels(export: dict[str, Any], provider: KernelProvider, path: Path) -> None:
    """Copies the kernels that were checked to a folder beside `path`.

    They are named by their hashes, so no earlier export is harmed.
    """
    require_writable(path)
    path = followed(path)
    arch = provider.resolve_arch(export["arch"])
    artifacts = [(_fetch(export, provider, variant), entry) for variant, entry in _entries(arch, export["tables"])]
    for artifact, entry in artifacts:
        library = artifact.folder / "kernel.so"
        digest, signature = sha256(library), signature_to_json(artifact.signature)
        entry["kernel"] = {"file": f"{path.stem}.kernels/{digest[:32]}.so", "sha256": digest, "signature": signature}
        export["version"] = max(export["version"], artifact.variant.format_version(artifact.signature))
        with replacing(path.parent / entry["kernel"]["file"]) as scratch:
            shutil.copyfile(library, scratch)
    export["cpu"] = platform.machine()


def default_path(best: Sequence[Result], whole: bool) -> Path:
    """The file in configs/ for an export. One of some problems never takes the name of the card's whole table."""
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
    problems = {problem for each in old.by_spec.values() for problem in each.winners}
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
