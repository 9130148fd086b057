"""Compiles a sample of the Blackwell space that has every legal pair of values, and puts each through the gate.

    python benchmarks/sm100_sweep.py [--arch sm103] [--first N] [--seed 0] [--jobs N] [--log FILE]

Head size, type and mask count as knobs, and retired values are included. The gate runs in the emulator. Builds
are cached, and with `--log` a second run skips what passed with the same kernel source.
Exits 1 unless every variant passes.
"""

import argparse
import itertools
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from fmhatune.build.compiler import Compiler
from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import Point
from fmhatune.devices.emulator import Emulator
from fmhatune.records import Variant
from fmhatune_kernels.family import Illegal, Value
from fmhatune_kernels.problem import DTYPES, HEAD_SIZES, Spec
from fmhatune_kernels.sm100 import FAMILY

NAMES = ("hd", "dtype", "causal", *(knob.name for knob in FAMILY.knobs))
VALUES = (HEAD_SIZES, DTYPES, (False, True), *(knob.values + knob.retired for knob in FAMILY.knobs))
PLACES = list(itertools.combinations(range(len(NAMES)), 2))
_CANDIDATES, _DRAWS = 50, 30_000

Pair = tuple[int, int, Value, Value]


def variant_of(arch: str, point: Point) -> Variant:
    values: dict[str, Any] = dict(zip(NAMES, point, strict=True))
    return Variant(arch, Spec(values.pop("hd"), values.pop("dtype"), values.pop("causal")), values)


def fits(point: Point) -> bool:
    variant = variant_of("sm100", point)
    try:
        FAMILY.plan(variant.spec, variant.config)
    except Illegal:
        return False
    return True


def pairs_of(point: Point) -> set[Pair]:
    return {(i, j, point[i], point[j]) for i, j in PLACES}


def holders(pair: Pair, chance: random.Random) -> list[Point]:
    """Legal points with the pair, drawn at random. None among so many draws counts as the pair's being illegal."""
    i, j, left, right = pair
    choices = [(left,) if k == i else (right,) if k == j else values for k, values in enumerate(VALUES)]
    draws = (tuple(map(chance.choice, choices)) for _ in range(_DRAWS))
    return list(itertools.islice(filter(fits, draws), _CANDIDATES))


def choose(seed: int) -> list[Point]:
    """Greedily, until every legal pair is covered."""
    chance, chosen = random.Random(seed), []
    missing = {(i, j, left, right) for i, j in PLACES for left in VALUES[i] for right in VALUES[j]}
    total = len(missing)
    while missing:
        pair = chance.choice(sorted(missing, key=str))
        if found := holders(pair, chance):
            chosen.append(max(found, key=lambda point: len(pairs_of(point) & missing)))
            missing -= pairs_of(chosen[-1])
        else:
            missing.remove(pair)
    covered = set().union(*map(pairs_of, chosen))
    print(f"{len(chosen)} variants cover {len(covered)} pairs; {total - len(covered)} are illegal", flush=True)
    return chosen


def try_point(compiler: Compiler, emulator: Emulator, arch: str, point: Point) -> dict[str, Any]:
    artifact = compiler.fetch(variant_of(arch, point))
    record = {"source": family_of(arch).source_hash, "point": point, "spill_bytes": artifact.resources.spill_bytes}
    if artifact.error:
        return {**record, "status": "build_failed", "detail": artifact.error}
    verdict = emulator.check(artifact, None, strict=True)
    return {**record, "status": verdict.status, "detail": verdict.detail}


def passed_before(log: Path | None, source_hash: str) -> dict[Point, dict[str, Any]]:
    records = map(json.loads, log.read_text().splitlines()) if log and log.exists() else ()
    return {tuple(it["point"]): it for it in records if it["source"] == source_hash and it["status"] == "ok"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", choices=("sm100", "sm103"), default="sm100")
    parser.add_argument("--first", type=int, metavar="N", help="stop after so many variants")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    points = choose(options.seed)[: options.first]
    known = passed_before(options.log, family_of(options.arch).source_hash)
    records = [known[point] for point in points if point in known]
    with closing(Compiler(options.jobs)) as compiler, closing(Emulator()) as emulator:
        pool = ThreadPoolExecutor(compiler.jobs)
        try:
            untried = (point for point in points if point not in known)
            for record in pool.map(lambda point: try_point(compiler, emulator, options.arch, point), untried):
                records.append(record)
                print(
                    f"{len(records)}/{len(points)}",
                    record["status"],
                    *record["point"],
                    record["detail"] or "",
                    flush=True,
                )
                if options.log:
                    with options.log.open("a") as log:
                        log.write(json.dumps(record) + "\n")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    statuses = Counter(record["status"] for record in records)
    print(f"{dict(statuses)}; {sum(bool(record['spill_bytes']) for record in records)} spill")
    return int(statuses["ok"] != len(points))


if __name__ == "__main__":
    sys.exit(main())
