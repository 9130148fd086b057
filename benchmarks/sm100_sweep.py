"""Compiles a sample of the Blackwell space that has every legal pair of values, and puts each through the gate.

    python benchmarks/sm100_sweep.py [--count 300] [--seed 0] [--jobs N] [--log FILE]

Head size, type and mask count as knobs. The gate runs in the emulator. Builds are cached, and with `--log` a second
run skips what passed with the same kernel source. Exits 1 unless every variant passes.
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
from fmhatune.catalog.space import Point, Space
from fmhatune.devices.emulator import Emulator
from fmhatune.records import Variant
from fmhatune_kernels.family import Value
from fmhatune_kernels.problem import DTYPES, HEAD_SIZES, Spec
from fmhatune_kernels.sm100 import FAMILY

NAMES = ("hd", "dtype", "causal", *(knob.name for knob in FAMILY.knobs))
PLACES = list(itertools.combinations(range(len(NAMES)), 2))
_CANDIDATES = 300

Pair = tuple[int, int, Value, Value]


def legal_points() -> dict[int, list[Point]]:
    """By head size. Both types take two bytes, so they have the same space."""
    points: dict[int, list[Point]] = {hd: [] for hd in HEAD_SIZES}
    for hd, causal in itertools.product(HEAD_SIZES, (False, True)):
        space = Space.of(FAMILY, Spec(hd, DTYPES[0], causal))
        paths = Counter(space.config(point)["p_path"] for point in space.points)
        print(f"hd {hd}, causal {causal}: {len(space)} legal, {dict(paths)}", flush=True)
        points[hd] += [(hd, dtype, causal, *point) for point in space.points for dtype in DTYPES]
    return points


def pairs_of(points: list[Point]) -> set[Pair]:
    columns = list(zip(*points, strict=True))
    return {(i, j, *values) for i, j in PLACES for values in set(zip(columns[i], columns[j], strict=True))}


def choose(points: dict[int, list[Point]], count: int, seed: int) -> list[Point]:
    """Greedily until every pair is covered, then at random with each head size in turn."""
    chance, everything = random.Random(seed), [point for group in points.values() for point in group]
    chance.shuffle(everything)
    missing, chosen = pairs_of(everything), dict[Point, None]()
    total = len(missing)
    while missing:
        i, j, left, right = chance.choice(sorted(missing, key=str))
        holders = (point for point in everything if point[i] == left and point[j] == right)
        best = max(itertools.islice(holders, _CANDIDATES), key=lambda point: len(pairs_of([point]) & missing))
        chosen[best] = None
        missing -= pairs_of([best])
    print(f"{len(chosen)} variants cover all {total} legal pairs of values", flush=True)
    groups = itertools.cycle(points.values())
    while len(chosen) < min(count, len(everything)):
        chosen[chance.choice(next(groups))] = None
    return list(chosen)


def try_point(compiler: Compiler, emulator: Emulator, point: Point) -> dict[str, Any]:
    values: dict[str, Any] = dict(zip(NAMES, point, strict=True))
    spec = Spec(values.pop("hd"), values.pop("dtype"), values.pop("causal"))
    artifact = compiler.fetch(Variant("sm100", spec, values))
    record = {"source": FAMILY.source_hash, "point": point, "spill_bytes": artifact.resources.spill_bytes}
    if artifact.error:
        return {**record, "status": "build_failed", "detail": artifact.error}
    verdict = emulator.check(artifact, None, strict=True)
    return {**record, "status": verdict.status, "detail": verdict.detail}


def passed_before(log: Path | None) -> dict[Point, dict[str, Any]]:
    records = map(json.loads, log.read_text().splitlines()) if log and log.exists() else ()
    return {tuple(it["point"]): it for it in records if it["source"] == FAMILY.source_hash and it["status"] == "ok"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    points, known = choose(legal_points(), options.count, options.seed), passed_before(options.log)
    records = [known[point] for point in points if point in known]
    with closing(Compiler(options.jobs)) as compiler, closing(Emulator()) as emulator:
        pool = ThreadPoolExecutor(compiler.jobs)
        try:
            for record in pool.map(lambda p: try_point(compiler, emulator, p), (p for p in points if p not in known)):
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
