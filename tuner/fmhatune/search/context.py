"""A tuning context: a provider of compiled variants, and the device that checks and times them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fmhatune.build.artifact import Artifact
from fmhatune.build.provider import KernelProvider, open_provider
from fmhatune.devices.device import Device
from fmhatune.devices.emulator import Emulator
from fmhatune.devices.gpu import Gpu
from fmhatune.errors import UsageError
from fmhatune.estimate.analytic import estimated_tflops
from fmhatune.host import machine
from fmhatune.measure.contender import FINAL, OURS, Contender
from fmhatune.peers.own import OwnPeer
from fmhatune.records import TIMINGS, Evidence, Result, Study, Variant, Verdict, tflops
from fmhatune_kernels.family import Config, Family, generator_of
from fmhatune_kernels.problem import Problem

_MOST_AHEAD = 16


@dataclass(frozen=True)
class Prepared:
    """A variant after all that the CPU can do for it. With a GPU at hand it has no verdict yet."""

    artifact: Artifact
    verdict: Verdict | None = None

    @property
    def contender(self) -> Contender:
        return Contender(OURS, self.artifact.folder)


class TuningContext:
    def __init__(
        self,
        provider: KernelProvider,
        arch: str,
        gpu: Device | None,
        timing: str = "sustained",
        emulator: Emulator | None = None,
    ) -> None:
        if timing not in TIMINGS:
            raise UsageError(f"timing {timing!r} is not known: use {' or '.join(TIMINGS)}")
        if provider.needs_gpu and not gpu:
            raise UsageError(f"a Python launcher cannot be emulated, so it needs an {arch} GPU: see `tune doctor`")
        self.provider, self.arch, self.gpu, self.timing = provider, arch, gpu, timing
        self.own_peers: Sequence[OwnPeer] = ()
        self.emulator = None if gpu else emulator or Emulator()
        self._threads, self._closed = ThreadPoolExecutor(provider.jobs), False
        self._read_gb_per_s: list[float | None] = []

    @classmethod
    def open(
        cls,
        arch: str = "auto",
        bundle: Path | str | None = None,
        timing: str = "sustained",
        jobs: int | None = None,
        emulate: bool = False,
        family: Path | str | None = None,
        patience_seconds: float | None = None,
    ) -> Self:
        return cls.on(open_provider(bundle, jobs, family, launchers=True), arch, timing, emulate, patience_seconds)

    @classmethod
    def on(
        cls,
        provider: KernelProvider,
        arch: str,
        timing: str,
        emulate: bool = False,
        patience_seconds: float | None = None,
    ) -> Self:
        """A context on a GPU of the architecture if there is one, or else in the emulator."""
        arch = provider.resolve_arch(arch)
        card = None if emulate else machine.card_for(arch)
        return cls(provider, arch, Gpu(card, patience_seconds) if card else None, timing)

    def __enter__(self) -> Self:
        return self

    def add_peers(self, peers: Sequence[OwnPeer]) -> None:
        """Has every final race take these too."""
        if peers and not self.gpu:
            raise UsageError(f"--peer needs an {self.arch} GPU to race on, and there is none: see `tune doctor`")
        self.own_peers = (*self.own_peers, *peers)

    def require_support(self, problem: Problem) -> None:
        self.provider.require_support(self.arch, problem)
        if self.gpu:
            self.gpu.require_room(problem)

    def require_open(self) -> None:
        """Raises if the run was stopped.

        That kills the workers, which must not be stored as their variants' crashes.
        """
        if self._closed:
            raise UsageError("the run was stopped")

    def stop(self) -> None:
        self._closed = True

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for part in (self.gpu, self.emulator, self.provider):
            if part:
                part.close()
        self._threads.shutdown()

    @property
    def lookahead(self) -> int:
        """How many variants to have under way. A choice made ahead knows less, so none is where it saves no time."""
        return min(self.provider.jobs, _MOST_AHEAD) + 1 if self.provider.compiles or self.emulator else 1

    def family(self, generator: str) -> Family | None:
        return self.provider.family(self.arch, generator)

    def studies(self, problem: Problem, label: str | None, generator: str) -> list[Study]:
        """The study of a family's new results, and after it those whose results are of the same code."""
        name, driver, timing = (self.gpu.card.name, self.gpu.card.driver, self.timing) if self.gpu else (None,) * 3
        long_turns = True if timing and FINAL[timing].turn_seconds else None
        built_by = (self.provider.dsl_version, self.provider.family_name)
        hashes = self.provider.source_hashes(self.arch, generator)
        return [Study(problem, self.arch, name, driver, timing, label, each, *built_by, long_turns) for each in hashes]

    def study(self, problem: Problem, label: str | None = None, generator: str | None = None) -> Study:
        """The study of a family's new results: by default, of the first family that serves the problem."""
        return self.studies(problem, label, generator or self.provider.generators(self.arch, problem.spec)[0])[0]

    def variant(self, problem: Problem, config: Config) -> Variant:
        return Variant(self.arch, problem.spec, config)

    def prepare(self, problem: Problem, config: Config) -> Future[Prepared]:
        self.provider.require_support(self.arch, problem)
        return self._threads.submit(self._prepare, problem, config)

    def _prepare(self, problem: Problem, config: Config) -> Prepared:
        artifact = self.provider.fetch_for(self.variant(problem, config), problem)
        if artifact.error:
            return Prepared(artifact, Verdict("build_failed", None, artifact.error))
        if not self.emulator:
            return Prepared(artifact)
        # Ours keep to the letter of the PTX manual. Other people's may take the liberties that FA4 takes.
        return Prepared(artifact, self.emulator.check(artifact, problem, strict=self.provider.family_name is None))

    def dump(self, problem: Problem, prepared: Prepared, into: Path) -> None:
        """Writes the problem's launch folder, unless the variant did not build."""
        if self.provider.needs_gpu:
            raise UsageError("a Python launcher has no launch folder: leave out --dump")
        if not prepared.artifact.error:
            with nullcontext(self.emulator) if self.emulator else closing(Emulator()) as emulator:
                emulator.dump(prepared.artifact, problem, into)

    def check(self, study: Study, prepared: Prepared) -> Result:
        """The gate's result, with no time."""
        artifact, verdict = prepared.artifact, prepared.verdict
        if verdict is None:
            assert self.gpu
            verdict = self.gpu.check(study.problem, prepared.contender)
        evidence: Evidence = "compiled" if artifact.error else "measured" if self.gpu else "emulated"
        result = Result(study, artifact.variant.config, verdict.status, evidence, artifact.resources)
        if verdict.modelled:
            modelled_tflops = tflops(study.problem, verdict.modelled.modelled_us)
            result = replace(result, estimated_tflops=modelled_tflops, modelled=verdict.modelled)
        elif self.gpu and verdict.status == "ok" and (family := self.family(result.generator)):
            spills = artifact.resources.spill_bytes or 0
            result = replace(result, estimated_tflops=estimated_tflops(family, study.problem, result.config, spills))
        if self.gpu and verdict.status == "ok" and result.memory_bound:
            result = replace(result, read_gb_per_s=self._bandwidth(self.gpu, study.problem))
        return replace(result, rel_error=verdict.rel_error, detail=verdict.detail)

    def _bandwidth(self, gpu: Device, problem: Problem) -> float | None:
        """The card's read bandwidth, measured once."""
        if not self._read_gb_per_s:
            self._read_gb_per_s.append(gpu.read_gb_per_s(problem, self.timing))
        return self._read_gb_per_s[0]

    def try_config(self, problem: Problem, config: Config) -> tuple[Result, Contender]:
        prepared = self.prepare(problem, config).result()
        return self.check(self.study(problem, None, generator_of(config)), prepared), prepared.contender
