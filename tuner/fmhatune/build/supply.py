"""Where compiled variants come from. The search cannot tell a compiler from a bundle."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from fmhatune.build.artifact import Artifact
from fmhatune.errors import UsageError
from fmhatune.records import Variant
from fmhatune.space import Narrowing, Space, pin
from fmhatune_kernels.family import Config, Family
from fmhatune_kernels.problem import Problem, Spec


class Supply(Protocol):
    @property
    def dsl_version(self) -> str: ...

    @property
    def jobs(self) -> int:
        """How many threads may usefully call `fetch` at once."""

    @property
    def compiles(self) -> bool:
        """Whether `fetch` can be slow."""

    @property
    def family_name(self) -> str | None:
        """That of a user's own generator."""

    def resolve_arch(self, arch: str) -> str: ...

    def family(self, arch: str) -> Family | None:
        """The generator, if its present source is the one that the variants come from."""

    def source_hash(self, arch: str) -> str: ...

    def space(self, arch: str, spec: Spec, narrowing: Narrowing) -> Space:
        """The variants that can be had. There is at least one."""

    def complete(self, arch: str, spec: Spec, given: Mapping[str, object]) -> Config:
        """The variant that can be had with the given knobs and is most like the default."""

    def offers(self, variant: Variant) -> bool: ...

    def fetch(self, variant: Variant) -> Artifact: ...

    def fetch_fa4(self, arch: str, problem: Problem) -> Path | None:
        """The folder of FlashAttention-4's kernel, if it can be had."""

    def close(self) -> None: ...


def open_supply(bundle: Path | str | None = None, jobs: int | None = None, family: Path | str | None = None) -> Supply:
    if bundle is not None and family is not None:
        raise UsageError("a bundle already holds its kernels: give --family to `tune build`, and --bundle alone here")
    if bundle is not None:
        from fmhatune.build.bundle import Bundle

        return Bundle(Path(bundle))
    from fmhatune.build.compiler import Compiler

    return Compiler(jobs, None if family is None else Path(family))


def space_for(supply: Supply, arch: str, spec: Spec, narrowing: Narrowing, given: Mapping[str, object] | None) -> Space:
    """A `given` config pins every knob that `narrowing` does not name."""
    pinned = {} if given is None else pin(supply.complete(arch, spec, given))
    return supply.space(arch, spec, {**pinned, **narrowing})


def fetch_all(supply: Supply, variants: Sequence[Variant]) -> Iterator[Artifact]:
    threads = ThreadPoolExecutor(supply.jobs)
    try:
        yield from threads.map(supply.fetch, variants)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
