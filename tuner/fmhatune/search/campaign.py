"""Many problems on many devices. Each model of card takes every problem, and its cards share them out."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fmhatune import machine
from fmhatune.build.supply import Supply, open_supply, space_for
from fmhatune.devices.emulator import Emulator
from fmhatune.devices.gpu import Gpu
from fmhatune.devices.pool import Pool, by_model
from fmhatune.errors import UsageError, require_extra
from fmhatune.records import Study
from fmhatune.search.loop import Budget, Outcome, Search, Watch
from fmhatune.search.workshop import Workshop
from fmhatune.space import Narrowing, Space
from fmhatune.store.results import Store
from fmhatune.workers.threads import in_background
from fmhatune_kernels.problem import Problem, Spec

_LOOK_SECONDS = 0.5  # for cards that have joined


@dataclass(frozen=True)
class Means:
    """What a run works with, as the flags say it."""

    arch: str = "auto"
    timing: str = "sustained"
    bundle: Path | str | None = None
    family: Path | str | None = None
    jobs: int | None = None
    patience_seconds: float | None = None
    devices: str | None = None
    ray: str | None = None


def _here(means: Means, stack: ExitStack) -> tuple[Supply, list[Pool], Emulator | None]:
    cards = machine.chosen_cards(means.devices or "")
    if not (cards := [card for card in cards if means.arch in ("auto", card.arch)]):
        raise UsageError(f"none of the devices {means.devices} has arch {means.arch}")
    supply = stack.enter_context(closing(open_supply(means.bundle, means.jobs, means.family)))
    return supply, by_model([stack.enter_context(closing(Gpu(card, means.patience_seconds))) for card in cards]), None


def _on_ray(means: Means, stack: ExitStack) -> tuple[Supply, list[Pool], Emulator | None]:
    if means.devices or means.family:
        advice = "give --family to `tune build`, and its bundle here" if means.family else "the cluster's are used"
        raise UsageError(f"--ray cannot go with {'--family' if means.family else '--devices'}: {advice}")
    require_extra("ray", "ray")
    from fmhatune.cluster import builds, gpus, session

    cluster = stack.enter_context(closing(session.Session(means.ray or "")))
    supply = open_supply(means.bundle) if means.bundle else builds.RayCompiler(cluster, means.jobs)
    pools = stack.enter_context(closing(gpus.Recruiter(cluster, means.arch, means.patience_seconds))).pools
    return supply, pools, None if pools else builds.RayEmulator(cluster)


@contextmanager
def workshops(means: Means) -> Iterator[list[Workshop]]:
    """One for each model of card, or one with the emulator."""
    with ExitStack() as stack:
        if means.devices is None and means.ray is None:
            supply = open_supply(means.bundle, means.jobs, means.family)
            shops = [Workshop.on(supply, means.arch, means.timing, patience_seconds=means.patience_seconds)]
        else:
            supply, pools, emulator = (_here if means.ray is None else _on_ray)(means, stack)
            places: list[tuple[str, Pool | None]] = [(p.card.arch, p) for p in pools]
            places = places or [(means.arch, None)]
            shops = [Workshop(supply, supply.resolve_arch(arch), gpu, means.timing, emulator) for arch, gpu in places]
        for shop in shops:
            stack.enter_context(shop)
        for shop in shops:
            stack.callback(shop.stop)  # They share a supply, so all stop before any closes it.
        yield shops


@dataclass(frozen=True)
class Campaign:
    store: Store
    problems: Sequence[Problem]
    budget: Budget
    narrowing: Narrowing = field(default_factory=dict)
    config: Mapping[str, object] | None = None
    label: str | None = None
    seed: int = 0

    def _spaces(self, shop: Workshop) -> dict[Spec, Space]:
        for problem in self.problems:
            if shop.gpu:
                shop.gpu.require_room(problem)
        specs = dict.fromkeys(problem.spec for problem in self.problems)
        return {spec: space_for(shop.supply, shop.arch, spec, self.narrowing, self.config) for spec in specs}

    def _search(self, shop: Workshop, study: Study, space: Space, watch: Watch) -> Outcome:
        return Search(shop, self.store, study, space, self.seed).run(self.budget, watch)

    def run(
        self,
        shops: Sequence[Workshop],
        watch: Watch = lambda *_: None,
        started: Callable[[Study], None] = lambda _: None,
        finished: Callable[[Outcome], None] = lambda _: None,
    ) -> list[Outcome]:
        """In the order of the problems. Whatever is wrong with any of them is raised before the first starts."""
        self.store.database.require_writable()
        spaces = {shop: self._spaces(shop) for shop in shops}
        waiting = {shop: deque(self.problems) for shop in shops}
        running: dict[Future[Outcome], tuple[Workshop, Problem]] = {}
        outcomes: dict[tuple[Workshop, Problem], Outcome] = {}
        while running or any(waiting.values()):
            for shop, queue in waiting.items():
                active = [problem for owner, problem in running.values() if owner is shop]
                if shop.gpu:
                    shop.gpu.expect([*active, *queue])
                for _ in range(min(max(shop.gpu.size if shop.gpu else 1, 1) - len(active), len(queue))):
                    started(study := shop.study(problem := queue.popleft(), self.label))
                    running[in_background(self._search, shop, study, spaces[shop][problem.spec], watch)] = shop, problem
            for done in wait(running, _LOOK_SECONDS, FIRST_COMPLETED).done:
                outcomes[running.pop(done)] = done.result()
                finished(done.result())
        return [outcomes[shop, problem] for shop in shops for problem in self.problems]
