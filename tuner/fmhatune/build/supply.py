"""Where compiled variants come from. The search cannot tell a compiler from a bundle."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from fmhatune.build.artifact import Artifact
from fmhatune.records import Variant
from fmhatune.space import Narrowing, Space, pin
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem, Spec


class Supply(Protocol):
    @property
    def dsl_version(self) -> str: ...

    @property
    def jobs(self) -> int:
        """How many threads may usefully call `fetch` at once."""

    def resolve_arch(self, arch: str) -> str: ...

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


def open_supply(bundle: Path | str | None = None, jobs: int | None = None) -> Supply:
    if bundle is not None:
        from fmhatune.build.bundle import Bundle

        return Bundle(Path(bundle))
    from fmhatune.build.compiler import Compiler

    return Compiler(jobs)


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
