"""Where compiled variants come from. The search cannot tell a compiler from a bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from fmhatune.build.artifact import Artifact
from fmhatune.records import Variant
from fmhatune.space import Narrowing, Space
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
