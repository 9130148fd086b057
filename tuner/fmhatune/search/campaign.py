"""Many problems on many devices. Each model of card takes every problem, and its cards share them out."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fmhatune.build.provider import KernelProvider, open_provider
from fmhatune.catalog.space import Narrowing, Space
from fmhatune.devices.emulator import Emulator
from fmhatune.devices.gpu import Gpu
from fmhatune.devices.pool import Pool, by_model
from fmhatune.errors import UsageError, require_extra
from fmhatune.host import machine
from fmhatune.peers.own import OwnPeer
from fmhatune.records import Study
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget, Outcome, Search, Watch
from fmhatune.store.results import Store
from fmhatune.workers.threads import in_background
from fmhatune_kernels.problem import Problem, Spec

_LOOK_SECONDS = 0.5  # for cards that have joined


@dataclass(frozen=True)
class TuningOptions:
    """The flags that decide a run's kernel provider and devices."""

    arch: str = "auto"
    timing: str = "sustained"
    bundle: Path | str | None = None
    family: Path | str | None = None
    jobs: int | None = None
    patience_seconds: float | None = None
    devices: str | None = None
    ray: str | None = None
    peers: Sequence[OwnPeer] = ()


def _here(options: TuningOptions, stack: ExitStack) -> tuple[KernelProvider, list[Pool], Emulator | None]:
    cards = machine.chosen_cards(options.devices or "")
    if not (cards := [card for card in cards if options.arch in ("auto", card.arch)]):
        raise UsageError(f"none of the devices {options.devices} has arch {options.arch}")
    provider = stack.enter_context(closing(open_provider(options.bundle, options.jobs, options.family, launchers=True)))
    return (
        provider,
        by_model([stack.enter_context(closing(Gpu(card, options.patience_seconds))) for card in cards]),
        None,
    )


def _on_ray(options: TuningOptions, stack: ExitStack) -> tuple[KernelProvider, list[Pool], Emulator | None]:
    if options.devices or options.family:
        advice = "give --family to `tune build`, and its bundle here" if options.family else "the cluster's are used"
        raise UsageError(f"--ray cannot go with {'--family' if options.family else '--devices'}: {advice}")
    if options.peers:
        raise UsageError("--ray cannot go with --peer: race it on one of the hosts, with `tune bench`")
    require_extra("ray", "ray")
    from fmhatune.cluster import builds, gpus, session

    cluster = stack.enter_context(closing(session.Session(options.ray or "")))
    provider = open_provider(options.bundle) if options.bundle else builds.RayCompiler(cluster, options.jobs)
    pools = stack.enter_context(closing(gpus.Recruiter(cluster, options.arch, options.patience_seconds))).pools
    return provider, pools, None if pools else builds.RayEmulator(cluster)


@contextmanager
def tuning_contexts(options: TuningOptions) -> Iterator[list[TuningContext]]:
    """Opens a tuning context for each model of card, or one with the emulator."""
    with ExitStack() as stack:
        if options.devices is None and options.ray is None:
            provider = open_provider(options.bundle, options.jobs, options.family, launchers=True)
            contexts = [
                TuningContext.on(provider, options.arch, options.timing, patience_seconds=options.patience_seconds)
            ]
        else:
            provider, pools, emulator = (_here if options.ray is None else _on_ray)(options, stack)
            places: list[tuple[str, Pool | None]] = [(p.card.arch, p) for p in pools]
            places = places or [(options.arch, None)]
            contexts = [
                TuningContext(provider, provider.resolve_arch(arch), gpu, options.timing, emulator)
                for arch, gpu in places
            ]
        for context in contexts:
            stack.enter_context(context)
        for context in contexts:
            stack.callback(context.stop)  # They share a provider, so all stop before any closes it.
            context.add_peers(options.peers)
        yield contexts


@dataclass(frozen=True)
class Campaign:
    store: Store
    problems: Sequence[Problem]
    budget: Budget
    narrowing: Narrowing = field(default_factory=dict)
    config: Mapping[str, object] | None = None
    label: str | None = None
    seed: int = 0

    def _spaces(self, context: TuningContext) -> dict[Spec, list[Space]]:
        for problem in self.problems:
            context.require_support(problem)
        specs = dict.fromkeys(problem.spec for problem in self.problems)
        return {spec: context.provider.spaces(context.arch, spec, self.narrowing, self.config) for spec in specs}

    def _study(self, context: TuningContext, problem: Problem, space: Space) -> Study:
        """The study for a family's search. One that was begun under an earlier hash of the same code goes on."""
        new, *earlier = context.studies(problem, self.label, space.generator)
        return next((study for study in earlier if self.store.history(study)), new)

    def _search(self, context: TuningContext, problem: Problem, spaces: Sequence[Space], watch: Watch) -> Outcome:
        spaces = context.provider.suited(context.arch, problem, spaces)
        first, *rivals = (Search(context, self.store, self._study(context, problem, s), s, self.seed) for s in spaces)
        return first.run(self.budget, watch, rivals=rivals)

    def run(
        self,
        contexts: Sequence[TuningContext],
        watch: Watch = lambda *_: None,
        started: Callable[[Study], None] = lambda _: None,
        finished: Callable[[Outcome], None] = lambda _: None,
    ) -> list[Outcome]:
        """Searches every problem, and gives the outcomes in their order.

        Whatever is wrong with any of them is raised before the first starts.
        """
        self.store.database.require_writable()
        spaces = {context: self._spaces(context) for context in contexts}
        waiting = {context: deque(self.problems) for context in contexts}
        running: dict[Future[Outcome], tuple[TuningContext, Problem]] = {}
        outcomes: dict[tuple[TuningContext, Problem], Outcome] = {}
        while running or any(waiting.values()):
            for context, queue in waiting.items():
                active = [problem for owner, problem in running.values() if owner is context]
                if context.gpu:
                    context.gpu.expect([*active, *queue])
                for _ in range(min(max(context.gpu.size if context.gpu else 1, 1) - len(active), len(queue))):
                    problem = queue.popleft()
                    started(context.study(problem, self.label))
                    search = in_background(self._search, context, problem, spaces[context][problem.spec], watch)
                    running[search] = context, problem
            for done in wait(running, _LOOK_SECONDS, FIRST_COMPLETED).done:
                outcomes[running.pop(done)] = done.result()
                finished(done.result())
        return [outcomes[context, problem] for context in contexts for problem in self.problems]
