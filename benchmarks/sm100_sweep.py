"""Compiles a sample of the Blackwell space that has every legal pair of values, and puts each through the gate.

    python benchmarks/sm100_sweep.py [--backward] [--arch sm103] [--first N] [--seed 0] [--jobs N] [--log FILE]

Head size, type and mask count as knobs, and retired values are included. `--backward` sweeps the backward generator,
for which V's head size and each feature count too. The gate runs in the emulator. Builds are cached, and with `--log`
a second run skips what passed with the same kernel source.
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

_CANDIDATES, _DRAWS = 50, 30_000
_BOTH = (False, True)
# By generator, the fields of a spec that count as knobs.
_SPECS: dict[str, dict[str, tuple[Any, ...]]] = {
    "forward": {"hd": HEAD_SIZES, "dtype": DTYPES, "causal": _BOTH},
    "backward": {
        "hd": (40, 64, 128, 192, 256),
        "hd_v": (None, 24, 120, 248),
        "dtype": DTYPES,
        **dict.fromkeys(("causal", "window", "softcap", "varlen", "sinks", "deterministic"), _BOTH),
        "backward": (True,),
    },
}

Pair = tuple[int, int, Value, Value]


def pairs_of(point: Point) -> set[Pair]:
    return {(i, j, point[i], point[j]) for i, j in itertools.combinations(range(len(point)), 2)}


class Sweep:
    """The points of one family. A point has the values of a spec's fields, and then those of the knobs."""

    def __init__(self, arch: str, generator: str) -> None:
        self.family, self._fields = family_of(arch, generator), _SPECS[generator]
        self._axes = {**self._fields, **{knob.name: knob.values + knob.retired for knob in self.family.knobs}}

    def variant_of(self, point: Point) -> Variant:
        values: dict[str, Any] = dict(zip(self._axes, point, strict=True))
        spec = Spec(**{name: values.pop(name) for name in self._fields})
        return Variant(self.family.arch, spec, values)

    def _fits(self, point: Point) -> bool:
        variant = self.variant_of(point)
        try:
            self.family.plan(variant.spec, variant.config)
        except Illegal:
            return False
        return True

    def _holders(self, pair: Pair, chance: random.Random) -> list[Point]:
        """Legal points with the pair, drawn at random. None among so many draws counts as the pair's being illegal."""
        i, j, left, right = pair
        choices = [(left,) if k == i else (right,) if k == j else each for k, each in enumerate(self._axes.values())]
        draws = (tuple(map(chance.choice, choices)) for _ in range(_DRAWS))
        return list(itertools.islice(filter(self._fits, draws), _CANDIDATES))

    def choose(self, seed: int) -> list[Point]:
        """Greedily, until every legal pair is covered."""
        chance, chosen, values = random.Random(seed), [], list(self._axes.values())
        places = itertools.combinations(range(len(values)), 2)
        missing = {(i, j, left, right) for i, j in places for left in values[i] for right in values[j]}
        total = len(missing)
        while missing:
            pair = chance.choice(sorted(missing, key=str))
            if found := self._holders(pair, chance):
                chosen.append(max(found, key=lambda point: len(pairs_of(point) & missing)))
                missing -= pairs_of(chosen[-1])
            else:
                missing.remove(pair)
        covered = set().union(*map(pairs_of, chosen))
        print(f"{len(chosen)} variants cover {len(covered)} pairs; {total - len(covered)} are illegal", flush=True)
        return chosen


def try_point(compiler: Compiler, emulator: Emulator, sweep: Sweep, point: Point) -> dict[str, Any]:
    artifact = compiler.fetch(sweep.variant_of(point))
    record = {"source": sweep.family.source_hash, "point": point, "spill_bytes": artifact.resources.spill_bytes}
    if artifact.error:
        return {**record, "status": "build_failed", "detail": artifact.error}
    verdict = emulator.check(artifact, None, strict=True)
    return {**record, "status": verdict.status, "detail": verdict.detail}


def passed_before(log: Path | None, source_hash: str) -> dict[Point, dict[str, Any]]:
    records = map(json.loads, log.read_text().splitlines()) if log and log.exists() else ()
    return {tuple(it["point"]): it for it in records if it["source"] == source_hash and it["status"] == "ok"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backward", dest="generator", action="store_const", const="backward", default="forward")
    parser.add_argument("--arch", choices=("sm100", "sm103"), default="sm100")
    parser.add_argument("--first", type=int, metavar="N", help="stop after so many variants")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    sweep = Sweep(options.arch, options.generator)
    points = sweep.choose(options.seed)[: options.first]
    known = passed_before(options.log, sweep.family.source_hash)
    records = [known[point] for point in points if point in known]
    with closing(Compiler(options.jobs)) as compiler, closing(Emulator()) as emulator:
        pool = ThreadPoolExecutor(compiler.jobs)
        try:
            untried = (point for point in points if point not in known)
            for record in pool.map(lambda point: try_point(compiler, emulator, sweep, point), untried):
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
