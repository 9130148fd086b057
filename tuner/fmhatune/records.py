"""The plain records that pass between workers, the search, the store and the user."""

import json
import statistics
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fmhatune.estimate.explanation import Explanation
from fmhatune.operations import bytes_of, flops_of, is_memory_bound
from fmhatune_kernels.family import FIRST_GENERATOR, Config, generator_of
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import Signature, first_signature

Status = Literal["ok", "wrong", "crashed", "timeout", "build_failed"]
Evidence = Literal["measured", "emulated", "compiled"]
TIMINGS = ("sustained", "rested")
BANDWIDTH = ("gb_per_s", "memory_bound", "read_gb_per_s", "share_of_bandwidth")  # among the fields of a result


def new_id() -> str:
    """A row's id. It is random, so that databases from different machines merge with no clash."""
    return uuid.uuid4().hex[:20]


def config_key(config: Config) -> str:
    return json.dumps(dict(config), sort_keys=True, separators=(",", ":"))


def tflops(problem: Problem, time_us: float | None) -> float | None:
    return None if time_us is None else flops_of(problem) / time_us / 1e6


def gb_per_s(problem: Problem, time_us: float | None) -> float | None:
    """The rate of the bytes that the problem must move at the least, in 10^9 a second."""
    return None if time_us is None else bytes_of(problem) / time_us / 1e3


@dataclass(frozen=True)
class Variant:
    """One kernel that a generator can make."""

    arch: str
    spec: Spec
    config: Config

    @property
    def generator(self) -> str:
        return generator_of(self.config)

    def format_version(self, signature: Signature = ()) -> int:
        """The least version of an export or a bundle that can hold it. Older releases read version 1."""
        as_at_first = self.generator == FIRST_GENERATOR and signature in ((), first_signature(self.spec))
        return 1 if as_at_first and not self.spec.later_features else 2

    def to_json(self) -> dict[str, Any]:
        return {"arch": self.arch, "spec": self.spec.to_json(), "config": dict(self.config)}


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of an SM. Registers and spills are read from the binary, so a failed build has none."""

    smem_bytes: int
    tmem_columns: int
    registers: int | None = None
    spill_bytes: int | None = None


@dataclass(frozen=True)
class Verdict:
    """What the gate says of a kernel. `modelled` is what the timing model says, if the emulator was the device."""

    status: Status
    rel_error: float | None = None
    detail: str | None = None
    modelled: Explanation | None = None


@dataclass(frozen=True)
class Timing:
    """One contender's part in a race. Sample i of every contender comes from the same round."""

    samples_us: list[float]
    sm_clock_mhz: list[int] = field(default_factory=list)
    power_w: list[float] = field(default_factory=list)
    throttle_reasons: list[str] = field(default_factory=list)
    other_processes: int = 0  # that had the card open meanwhile

    @property
    def time_us(self) -> float:
        return statistics.median(self.samples_us)


@dataclass(frozen=True)
class Study:
    """Everything that must agree for two results to be ranked together, or for one to stand in for a new trial."""

    problem: Problem
    arch: str
    gpu: str | None
    driver: str | None
    timing: str | None
    label: str | None
    source_hash: str
    dsl_version: str
    family: str | None = None  # the name of a user's own generator
    long_turns: bool | None = None  # True if each finalist ran alone, at a clock of its own

    @property
    def how_timed(self) -> str | None:
        """The timing mode in words. A sustained final with no long turns had one clock for all its contenders."""
        in_short_turns = self.timing == "sustained" and not self.long_turns
        return self.timing and f"{self.timing} timing{' in short turns' * in_short_turns}"


@dataclass(frozen=True)
class Standing:
    """What a final race shows of a variant beyond its time. Intervals are at 95%.

    `tied` says that the race could not tell it from the winner. `gain` is the default config's time over its own.
    """

    low_us: float
    high_us: float
    tied: bool
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    joules: float | None = None


@dataclass(frozen=True)
class Result:
    """The outcome of one variant on one problem.

    `score_us` is its time on the scale of the study's first trial, by way of its ratio to the leader that it raced,
    so the card's drift is not in it. One with a `standing` has its `time_us` from the study's last race of the best.
    `stale` says how today's kernel or driver differs from the one that was checked.

    A trial that `store.speeds` has placed has its `time_us` on the winner's scale, and its reading in `raw_time_us`.
    `modelled` is what the timing model said of a new result, on its way to the store.
    `read_gb_per_s` is the card's read bandwidth, which a run measures if its problem is memory-bound.
    """

    study: Study
    config: Config
    status: Status
    evidence: Evidence
    resources: Resources
    time_us: float | None = None
    score_us: float | None = None
    standing: Standing | None = None
    estimated_tflops: float | None = None
    rel_error: float | None = None
    detail: str | None = None
    stale: str | None = None
    id: str = field(default_factory=new_id)
    raw_time_us: float | None = None
    modelled: Explanation | None = field(default=None, compare=False, repr=False)
    read_gb_per_s: float | None = None

    @property
    def generator(self) -> str:
        return generator_of(self.config)

    @property
    def finalist(self) -> bool:
        return self.standing is not None

    @property
    def tflops(self) -> float | None:
        return tflops(self.study.problem, self.time_us)

    @property
    def gb_per_s(self) -> float | None:
        return gb_per_s(self.study.problem, self.time_us)

    @property
    def memory_bound(self) -> bool:
        return is_memory_bound(self.study.problem)

    @property
    def share_of_bandwidth(self) -> float | None:
        return self.gb_per_s / self.read_gb_per_s if self.gb_per_s and self.read_gb_per_s else None

    @property
    def rank(self) -> tuple[int, float]:
        """A key that sorts a study's results, the best first.

        A lucky trial never outranks a time that a final race confirmed.
        """
        if self.status != "ok":
            return 3, 0.0
        if self.time_us is None:
            return 2, -(self.estimated_tflops or 0.0)
        return (0, self.time_us) if self.finalist else (1, self.score_us or self.time_us)

    def to_json(self) -> dict[str, Any]:
        raw = {"raw_tflops": tflops(self.study.problem, self.raw_time_us), "raw_time_us": self.raw_time_us}
        return {
            **{name: value for name, value in vars(self.study).items() if value or name != "long_turns"},
            "problem": self.study.problem.to_json(),
            "config": dict(self.config),
            "status": self.status,
            "evidence": self.evidence,
            "tflops": self.tflops,
            **{name: getattr(self, name) for name in BANDWIDTH},
            "time_us": self.time_us,
            **(raw if self.raw_time_us else {}),
            "estimated_tflops": self.estimated_tflops,
            "rel_error": self.rel_error,
            "resources": asdict(self.resources),
            "final": self.standing and asdict(self.standing),
            "stale": self.stale,
            "detail": self.detail,
        }


@dataclass(frozen=True)
class PeerResult:
    """Another library's kernel in the same race. `speedup` is its time over our best's, with a 95% interval."""

    problem: Problem
    name: str
    status: Status | Literal["unavailable"]
    time_us: float | None = None
    rel_error: float | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    detail: str | None = None
    id: str = field(default_factory=new_id)

    @property
    def tflops(self) -> float | None:
        return tflops(self.problem, self.time_us)

    @property
    def gb_per_s(self) -> float | None:
        return gb_per_s(self.problem, self.time_us)

    def to_json(self) -> dict[str, Any]:
        names = ("name", "status", "tflops", "gb_per_s", "time_us", "rel_error", "speedup", "interval", "detail")
        return {name: getattr(self, name) for name in names}
