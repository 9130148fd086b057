"""Plays back recorded timings as a kernel provider and a GPU, so that a search can be judged with neither."""

import json
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fmhatune.build.artifact import Artifact
from fmhatune.build.provider import KernelProvider
from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import Narrowing, Point, Space, narrow
from fmhatune.devices.device import Device
from fmhatune.host.machine import Card
from fmhatune.measure.contender import OURS, Contender, Pace
from fmhatune.records import Resources, Timing, Variant, Verdict
from fmhatune_kernels.family import FIRST_GENERATOR, Config, Family, generator_of
from fmhatune_kernels.problem import Problem, Spec

_REPLAY_SECONDS = 0.004  # about what one replay of a race's graph takes


@dataclass(frozen=True)
class Landscape:
    """Every variant of a narrowed space on one problem. A variant that failed has no time.

    `noise` holds samples over their race's median, as recorded. `trial_seconds` is what a variant took, gate included.
    """

    problem: Problem
    arch: str
    gpu: str
    source_hash: str
    knobs: dict[str, tuple[Any, ...]]
    times_us: dict[Point, float | None]
    spill_bytes: dict[Point, int]
    noise: list[float]
    trial_seconds: float

    @classmethod
    def read(cls, path: Path) -> "Landscape":
        data = json.loads(path.read_text())
        times = {tuple(row[:-2]): row[-1] for row in data["variants"]}
        spills = {tuple(row[:-2]): row[-2] for row in data["variants"]}
        knobs = {name: tuple(values) for name, values in data["knobs"].items()}
        about = (Problem(**data["problem"]), data["arch"], data["gpu"], data["source_hash"])
        return cls(*about, knobs, times, spills, data["noise"], data["trial_seconds"])

    def write(self, path: Path) -> None:
        about = {"problem": self.problem.to_json(), "arch": self.arch, "gpu": self.gpu, "source_hash": self.source_hash}
        head = json.dumps({**about, "knobs": self.knobs, "noise": self.noise, "trial_seconds": self.trial_seconds})[:-1]
        rows = ",\n".join(json.dumps([*point, self.spill_bytes[point], us]) for point, us in self.times_us.items())
        path.write_text(f'{head}, "variants": [\n{rows}\n]}}\n')

    @cached_property
    def best_us(self) -> float:
        return min(filter(None, self.times_us.values()))

    def point(self, config: Config) -> Point:
        return tuple(config.get(name, "") for name in self.knobs)


class ReplayProvider(KernelProvider):
    """Provides a landscape's variants. A variant's folder is its place in the landscape."""

    compiles, jobs, family_name, dsl_version = False, 1, None, "replay"

    def __init__(self, landscape: Landscape) -> None:
        self._landscape = landscape
        self._places = {point: place for place, point in enumerate(landscape.times_us)}

    def resolve_arch(self, arch: str) -> str:
        return self._landscape.arch

    def generators(self, arch: str, spec: Spec) -> list[str]:
        return [generator_of({name: values[0] for name, values in self._landscape.knobs.items()})]

    def family(self, arch: str, generator: str = FIRST_GENERATOR) -> Family | None:
        family = family_of(arch, generator)
        return family if [knob.name for knob in family.knobs] == list(self._landscape.knobs) else None

    def source_hashes(self, arch: str, generator: str = FIRST_GENERATOR) -> tuple[str, ...]:
        return (self._landscape.source_hash,)

    def space_of(self, arch: str, spec: Spec, generator: str, narrowing: Narrowing) -> Space:
        knobs = narrow(self._landscape.knobs, narrowing)
        points = [point for point in self._places if all(map(tuple.__contains__, knobs.values(), point))]
        return Space(knobs, points, family_of(arch, generator).default(spec))

    def offers(self, variant: Variant) -> bool:
        return self._landscape.point(variant.config) in self._places

    def fetch(self, variant: Variant) -> Artifact:
        point = self._landscape.point(variant.config)
        return Artifact(
            Path(str(self._places[point])), variant, Resources(0, 0, None, self._landscape.spill_bytes[point])
        )


class ReplayGpu(Device):
    """A GPU that answers with recorded times and noise. Its card's name says so, in whatever is stored.

    In `real_time`, a trial takes as long as one did in the recording, and any other race as long as its pace says.
    """

    def __init__(self, landscape: Landscape, seed: int = 0, real_time: bool = False) -> None:
        self._trial_seconds = landscape.trial_seconds * real_time
        self.card = Card(f"Replay of {landscape.gpu}", landscape.arch, "replay", "replay", 2**60)
        self._times, self._noise, self._chance = list(landscape.times_us.values()), landscape.noise, random.Random(seed)

    def _time(self, contender: Contender) -> float | None:
        return self._times[int(contender.folder.name)] if contender.folder and contender.maker == OURS else None

    def versions(self, problem: Problem) -> dict[str, str]:
        return {}

    def refusal(self, problem: Problem, contender: Contender) -> str | None:
        return "a landscape has no peers"

    def check(self, problem: Problem, contender: Contender) -> Verdict:
        return Verdict("ok") if self._time(contender) else Verdict("wrong", None, "it failed when it was recorded")

    def race(self, problem: Problem, contenders: Sequence[Contender], pace: Pace) -> list[Timing]:
        if self._trial_seconds:
            time.sleep(self._trial_seconds if pace.thrifty else pace.least_seconds(len(contenders)))
        times = [self._time(contender) or 0 for contender in contenders]
        return [Timing([us * self._sample_noise(pace) for _ in range(pace.rounds)]) for us in times]

    def _sample_noise(self, pace: Pace) -> float:
        """The noise was recorded on single replays, and a long turn's sample is the median of its second half's."""
        replays = max(round(pace.turn_seconds / 2 / _REPLAY_SECONDS), 1)
        return statistics.median(self._chance.choices(self._noise, k=replays))

    def read_gb_per_s(self, problem: Problem, timing: str) -> None:
        return None

    def joules(self, problem: Problem, contender: Contender) -> float | None:
        return None
