"""Where compiled variants come from. The search cannot tell a compiler from a bundle."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from fmhatune.build.artifact import Artifact
from fmhatune.catalog.families import is_launcher
from fmhatune.catalog.space import Narrowing, Space, of_each_generator, pin
from fmhatune.catalog.untuned import suggestion
from fmhatune.errors import UsageError
from fmhatune.estimate.untuned import untuned_config
from fmhatune.records import Variant
from fmhatune_kernels.family import FIRST_GENERATOR, Config, Family, generator_of
from fmhatune_kernels.problem import Problem, Spec


class KernelProvider(ABC):
    """Provides the kernels of one or more competing families, each of which it knows by its generator's name."""

    dsl_version: str
    jobs: int  # how many threads may usefully call `fetch` at once
    compiles: bool  # whether `fetch` can be slow
    family_name: str | None  # that of a user's own file
    needs_gpu = False  # whether its kernels are out of the emulator's reach

    @abstractmethod
    def resolve_arch(self, arch: str) -> str: ...

    @abstractmethod
    def generators(self, arch: str, spec: Spec) -> list[str]:
        """The names of the families that serve the spec. If none does, that of one which can say why."""

    @abstractmethod
    def family(self, arch: str, generator: str = FIRST_GENERATOR) -> Family | None:
        """The family, if its present source is the one that the variants come from."""

    @abstractmethod
    def source_hashes(self, arch: str, generator: str = FIRST_GENERATOR) -> tuple[str, ...]:
        """The source hash of the family's new results, and after it any others that stand for the same code."""

    @abstractmethod
    def space_of(self, arch: str, spec: Spec, generator: str, narrowing: Narrowing) -> Space:
        """One family's variants that can be had. Raises if there is none."""

    @abstractmethod
    def offers(self, variant: Variant) -> bool: ...

    @abstractmethod
    def fetch(self, variant: Variant) -> Artifact: ...

    def fetch_for(self, variant: Variant, problem: Problem) -> Artifact:
        """As `fetch`, for a variant that is about to run on the problem."""
        return self.fetch(variant)

    def require_support(self, arch: str, problem: Problem) -> None:  # noqa: B027
        """Refuses a problem for what its spec does not tell, such as grouped heads."""

    def fetch_fa4(self, arch: str, problem: Problem, sm_count: int | None = None) -> Path | None:
        """The folder of FlashAttention-4's kernel, if it can be had.

        Its persistent grid is compiled in, so it is built for the card's SMs: by default, those of the usual card.
        """
        return None

    def fa4_handicap(self, arch: str, problem: Problem, sm_count: int | None) -> str | None:
        """Why the kernel from `fetch_fa4` may not do FlashAttention-4 justice on a card with so many SMs, if so."""
        return None

    def close(self) -> None:  # noqa: B027
        """Ends its workers, if it has any."""

    def spaces(self, arch: str, spec: Spec, narrowing: Narrowing, given: Mapping[str, object] | None) -> list[Space]:
        """The variants of each family that has those knobs. A `given` config pins all that `narrowing` does not."""
        if given is not None:
            narrowing = {**pin(self.complete(arch, spec, given)), **narrowing}
        generators = self.generators(arch, spec)
        return list(of_each_generator(generators, narrowing, lambda *chosen: self.space_of(arch, spec, *chosen)))

    def space(self, arch: str, spec: Spec, narrowing: Narrowing) -> Space:
        """The variants of the first family that has those knobs."""
        generators = self.generators(arch, spec)
        return next(of_each_generator(generators, narrowing, lambda *chosen: self.space_of(arch, spec, *chosen)))

    def complete(self, arch: str, spec: Spec, given: Mapping[str, object]) -> Config:
        """The variant that can be had with the given knobs and is most like the default."""
        return self.space(arch, spec, pin(given)).default

    def suited(self, arch: str, problem: Problem, spaces: Sequence[Space]) -> list[Space]:
        """Those of a spec's spaces that are worth searching for this shape, or all if none is.

        The one that would serve it with no tuning comes first, and has that config as its default.
        """
        families = {space.generator: family for space in spaces if (family := self.family(arch, space.generator))}
        unsuited = [name for name, family in families.items() if family.suits and not family.suits(problem)]
        kept = [space for space in spaces if space.generator not in unsuited] or list(spaces)
        knobs = suggestion(families.values(), problem)
        first = [space for space in kept if knobs and space.generator == generator_of(knobs)]
        rest = [space for space in kept if not first or space is not first[0]]
        return [*(replace(space, centre={**space.centre, **knobs}) for space in first), *rest]

    def complete_for(self, arch: str, problem: Problem, given: Mapping[str, object]) -> Config:
        """As `complete`, but with no knobs given it is the variant that suits this shape."""
        families = [family for name in self.generators(arch, problem.spec) if (family := self.family(arch, name))]
        if given or self.compiles:
            return self.complete(arch, problem.spec, given or untuned_config(families, problem))
        return self.suited(arch, problem, self.spaces(arch, problem.spec, {}, None))[0].default


def open_provider(
    bundle: Path | str | None = None, jobs: int | None = None, family: Path | str | None = None, launchers: bool = False
) -> KernelProvider:
    """A family that is a Python launcher has no compiled code, so only a caller that takes `launchers` gets one."""
    if bundle is not None and family is not None:
        raise UsageError("a bundle already holds its kernels: give --family to `tune build`, and --bundle alone here")
    if bundle is not None:
        from fmhatune.build.bundle import Bundle

        return Bundle(Path(bundle))
    if family is not None and is_launcher(Path(family)):
        if not launchers:
            raise UsageError(
                f"{family} is a Python launcher, so it has no compiled kernel to bundle, export or explain"
            )
        from fmhatune.build.launchers import Launchers

        return Launchers(jobs, Path(family))
    from fmhatune.build.compiler import Compiler

    return Compiler(jobs, None if family is None else Path(family))


def fetch_all(provider: KernelProvider, variants: Sequence[Variant]) -> Iterator[Artifact]:
    threads = ThreadPoolExecutor(provider.jobs)
    try:
        yield from threads.map(provider.fetch, variants)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
