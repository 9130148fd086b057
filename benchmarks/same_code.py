"""Checks that the working tree compiles the variants in results.db to the same machine code as a commit did.

    python benchmarks/same_code.py [--since HEAD] [--arch sm90|sm100] [--sample N] [--seed 0] [--jobs N] [--record]

It looks only at families whose source hash differs from the commit's. A variant is the same if its SASS, its resources,
its parameters' layout and the host code that launches it are. It needs no GPU, compiles each variant from both trees,
and exits 1 if any differs.

An edit can change a family's code fingerprint and leave its machine code alone, which would make the stored results
stale for nothing. For each family whose variants all agree, `--record` notes in fmhatune_kernels/same_code.json that
today's fingerprint stands for the commit's source hash. If only some agree, the family takes a new hash, and `--record`
gives that to each study in results.db whose own variants all agree. It takes no `--sample`.
"""

import argparse
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from sqlalchemy import update

from fmhatune.build.artifact import Artifact
from fmhatune.build.compiler import Compiler
from fmhatune.build.cubin import device_code_digest, launch_code_digest
from fmhatune.build.provider import fetch_all
from fmhatune.catalog.families import family_of
from fmhatune.records import Result, Variant
from fmhatune.store import schema
from fmhatune.store.results import Store, conditions, of_study
from fmhatune_kernels.family import SAME_CODE

ROOT = Path(__file__).resolve().parents[1]
_CALL = """
import pickle, sys, same_code
name, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(getattr(same_code, name)(*arguments), sys.stdout.buffer)
"""


def source_hash(arch: str, generator: str) -> str:
    return family_of(arch, generator).source_hash


def machine_code(artifact: Artifact) -> tuple[str, str, int]:
    if artifact.error:
        raise SystemExit(f"{artifact.variant} did not build: {artifact.error}")
    host_object = (artifact.folder / "kernel.o").read_bytes()
    return device_code_digest(host_object), launch_code_digest(host_object), artifact.resources.smem_bytes


def digests(variants: list[Variant], jobs: int | None) -> list[tuple[str, str, int]]:
    with closing(Compiler(jobs)) as compiler:
        return list(map(machine_code, fetch_all(compiler, variants)))


def in_tree(tree: Path, function, *arguments):
    """Calls a function of this script with the packages of another tree."""
    path = os.pathsep.join(map(str, (tree / "tuner", tree / "kernels", ROOT / "benchmarks")))
    call = {"input": pickle.dumps((function.__name__, arguments)), "env": {**os.environ, "PYTHONPATH": path}}
    return pickle.loads(subprocess.check_output([sys.executable, "-c", _CALL], **call))


def variant_of(result: Result) -> Variant:
    return Variant(result.study.arch, result.study.problem.spec, result.config)


def stored_variants(arch: str | None) -> dict[tuple[str, str], list[Variant]]:
    """By architecture and generator."""
    found: dict[tuple[str, str], dict[str, Variant]] = {}
    for result in Store(ROOT / "results.db").results({"family": [None]} | ({"arch": [arch]} if arch else {})):
        variant = variant_of(result)
        found.setdefault((variant.arch, variant.generator), {})[json.dumps(variant.to_json())] = variant
    return {family: list(variants.values()) for family, variants in found.items()}


def record(fingerprint: str, earlier_hash: str) -> None:
    """Makes the fingerprint the only one that stands for that source hash."""
    others = {new: old for new, old in json.loads(SAME_CODE.read_text()).items() if old != earlier_hash}
    SAME_CODE.write_text(json.dumps(others | {fingerprint: earlier_hash}, indent=2) + "\n")


def carry_over(family: tuple[str, str], earlier_hash: str, differing: list[Variant]) -> None:
    """Gives today's source hash to each stored study that has none of the `differing` variants."""
    store = Store(ROOT / "results.db")
    results = store.results({"arch": [family[0]], "source_hash": [earlier_hash], "family": [None]})
    changed = {each.study for each in results if variant_of(each) in differing}
    unchanged = {each.study for each in results} - changed
    today = update(schema.runs).values(source_hash=source_hash(*family))
    with store.database.transaction(write=True) as connection:
        for study in unchanged:
            connection.execute(today.where(*conditions(of_study(study))))
    print(f"{len(unchanged)} studies are carried over. Measure these again:")
    print(*sorted(str(study.problem) for study in changed), sep="\n")


def compare(tree: Path, family: tuple[str, str], variants: list[Variant], options: argparse.Namespace) -> bool:
    if (earlier_hash := in_tree(tree, source_hash, *family)) == source_hash(*family):
        print(*family, "has the same source hash")
        return True
    variants = random.Random(options.seed).sample(variants, min(options.sample or len(variants), len(variants)))
    pairs = zip(variants, in_tree(tree, digests, variants, options.jobs), digests(variants, options.jobs), strict=True)
    differing = [variant for variant, then, now in pairs if then != now]
    for variant in differing:
        print(f"differs: {variant.spec}:", *(f"{name}={value}" for name, value in variant.config.items()))
    print(*family, f"has the same machine code in {len(variants) - len(differing)} of {len(variants)} variants")
    if options.record and differing:
        carry_over(family, earlier_hash, differing)
    elif options.record:
        record(family_of(*family).code_fingerprint, earlier_hash)
    return not differing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--since", default="HEAD", metavar="COMMIT")
    parser.add_argument("--arch", choices=("sm90", "sm100"))
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--sample", type=int, metavar="N")
    extent.add_argument("--record", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if options.sample is not None and options.sample < 1:
        parser.error("--sample must be at least 1")
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.check_output(["git", "archive", options.since, "tuner", "kernels"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        same = [compare(Path(tree), *each, options) for each in stored_variants(options.arch).items()]
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main())
