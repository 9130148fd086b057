"""The steps of a qualification. Each records what it finds at once, and passes over what an earlier run has done."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fmhatune.build.provider import KernelProvider
from fmhatune.catalog.space import Space, is_ordered, spell
from fmhatune.devices.pool import Pool
from fmhatune.errors import UsageError
from fmhatune.measure.contender import FINAL
from fmhatune.qualify.knob_values import KnobValues, Setting
from fmhatune.qualify.problems import GRID, HEADLINE, ONE_FOR_EACH_SPEC, P_PATH, PACKED
from fmhatune.qualify.shortlist import ShortlistCompiler
from fmhatune.qualify.workspace import Workspace
from fmhatune.records import Result, config_key
from fmhatune.search.ablate import ablate
from fmhatune.search.context import Prepared, TuningContext
from fmhatune.search.loop import Budget, Outcome, Search
from fmhatune.store.choose import nearest_winners
from fmhatune.store.results import Run
from fmhatune.workers.threads import in_background
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

# What a search leaves for its final: a race of five variants and three peers, their checks and the energy readings.
_FINAL_SECONDS = FINAL["sustained"].least_seconds(8) + 7.0
_SHORTEST_SEARCH_SECONDS = _FINAL_SECONDS + 10.0
_WINNERS = 2  # of the nearest shapes, which a cell tries before it is searched
_JOBS_FOR_EACH_FA4_BUILD = 4


class Turn(TuningContext):
    """One step's use of the provider and the cards. Once it is stopped, work that is left ends at its next variant."""

    def __init__(self, provider: KernelProvider, pool: Pool, deadline: float) -> None:
        super().__init__(provider, pool.card.arch, pool)
        self.pool, self._deadline = pool, deadline
        self.errors: list[str] = []
        self.complete = True

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def prepare(self, problem: Problem, config: Config) -> Future[Prepared]:
        self.require_open()
        return super().prepare(problem, config)

    def stop(self) -> None:
        super().stop()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def for_each(
        self, problems: Sequence[Problem], work: Callable[[Problem], None], at_once: int | None = None
    ) -> None:
        """Works on the problems in order until the deadline, by default on as many at once as there are cards.

        An error costs its own problem, and no other.
        """
        waiting, running = deque(problems), dict[Future[None], Problem]()
        while (waiting or running) and self.seconds_left and self.pool.size:
            while waiting and len(running) < (at_once or self.pool.size):
                self.pool.expect([*running.values(), *(waiting if at_once is None else [waiting[0]])])
                problem = waiting.popleft()
                running[in_background(work, problem)] = problem
            for done in wait(running, self.seconds_left, FIRST_COMPLETED).done:
                problem = running.pop(done)
                if error := done.exception():
                    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
                    self.errors.append(f"{problem}: {kind}{error}")
            self.pool.expect([*running.values(), *waiting])
        self.complete &= not (waiting or running)


def packed_configs(values: KnobValues) -> list[Config]:
    """The packed spec's first config, and one for each named value, since any of those may decide how O is stored."""
    spec = PACKED[0].spec
    named = [(name, value) for name, value in values.settings if not is_ordered(values.knobs[name])]
    if (start := values.start(spec)) is None:
        return []
    return [start, *(config for config in values.with_each(spec, start, named) if config != start)]


def _spelt(settings: set[Setting], values: KnobValues) -> list[str]:
    return [f"{name}={spell(value)}" for name, value in values.settings if (name, value) in settings]


class Steps:
    """What a qualification can do. `builder` compiles ahead of the steps, and `say` takes a line of progress."""

    def __init__(self, builder: Turn, workspace: Workspace, values: KnobValues, say: Callable[[str], None]) -> None:
        self._builder, self._workspace, self._values, self._say = builder, workspace, values, say
        self._store, self._journal = workspace.store, workspace.journal

    def _build_fa4(self, problems: deque[Problem]) -> None:
        provider, card = self._builder.provider, self._builder.pool.card
        with suppress(IndexError):
            while True:
                with suppress(UsageError):  # The final meets the same error, and stores it.
                    provider.fetch_fa4(card.arch, problems.popleft(), card.sm_count)

    def build_ahead(self) -> None:
        """Starts the builds that the first step and the finals will wait for."""
        unbuilt = deque(GRID)
        for _ in range(max(self._builder.provider.jobs // _JOBS_FOR_EACH_FA4_BUILD, 1)):
            in_background(self._build_fa4, unbuilt)
        for problem in ONE_FOR_EACH_SPEC:
            if start := self._values.start(problem.spec):
                self._builder.prepare(problem, start)
                for setting in self._values.settings if problem == HEADLINE else ():
                    for config in self._values.with_each(problem.spec, start, [setting]):
                        self._builder.prepare(problem, config)

    def _watch(self, result: Result, *_: int) -> None:
        if result.status != "ok":
            config = " ".join(f"{name}={spell(value)}" for name, value in result.config.items())
            self._say(f"{result.status}: {result.study.problem}: {config}: {result.detail}")
            self._workspace.keep_launch(result)

    def _search_of(self, turn: Turn, problem: Problem, configs: Sequence[Config]) -> Search:
        """A search that knows only these configs. The first stands for the default."""
        knobs = self._values.knobs
        points = list(dict.fromkeys(tuple(config[name] for name in knobs) for config in configs))
        return Search(turn, self._store, turn.study(problem), Space(knobs, points, configs[0]))

    def knob_values(self, turn: Turn) -> None:
        """Puts each knob value, and each spec's default, through the gate."""

        def try_each(problem: Problem, configs: list[Config]) -> list[Result]:
            return self._search_of(turn, problem, configs).try_each(configs, self._watch)

        values = self._values
        turn.for_each(ONE_FOR_EACH_SPEC, lambda each: values.try_on(each.spec, partial(try_each, each)), at_once=1)
        self._start_listing()
        left_out_of = {str(spec): _spelt(some, values) for spec, some in dict(values.left_out_of).items() if some}
        self._journal.record("knobs", "passed", _spelt(values.proven, values))
        self._journal.record("knobs", "left_out", _spelt(values.left_out, values))
        self._journal.record("knobs", "left_out_of", left_out_of)
        self._journal.record("knobs", "unproven", _spelt({*values.settings} - values.proven - values.left_out, values))

    def _record_cell(self, outcome: Outcome, searched: int) -> None:
        best, problem = outcome.best, outcome.study.problem
        if best is None:
            raise UsageError("no variant passed")
        peers = [peer.to_json() for peer in outcome.peers]
        self._journal.record("cells", problem, {"best": best.to_json(), "peers": peers, "searched": searched})
        self._say(f"{problem}: {best.tflops or 0:.1f} TFLOP/s")

    def _race_known(self, turn: Turn, problem: Problem) -> None:
        if self._journal.get("cells", problem):
            return
        bests = self._store.bests({"arch": [turn.arch], "hd": [problem.hd]})
        winners = {config_key(best.config): best.config for best in nearest_winners(bests, problem)}
        usable = [config for config in winners.values() if self._values.usable(problem.spec, config)]
        if not (configs := [*filter(None, [self._values.start(problem.spec)]), *usable[:_WINNERS]]):
            raise UsageError("every config near the default has a value that is left out")
        search = self._search_of(turn, problem, configs)
        search.try_each(configs, self._watch)
        self._record_cell(search.run(Budget(trials=1)), searched=0)

    def beside_the_peers(self, turn: Turn, problems: Sequence[Problem]) -> None:
        """Races each problem's default and the nearest winners against the peers, with no search."""
        turn.for_each(problems, partial(self._race_known, turn))

    def _start_listing(self) -> None:
        """Has the searches' spaces listed, now that it is known which values they may have."""
        provider, arch = self._builder.provider, self._builder.arch
        if isinstance(provider, ShortlistCompiler):
            known = [result.config for result in self._store.results({"arch": [arch]}) if result.status == "ok"]
            for problem in ONE_FOR_EACH_SPEC:
                provider.start_listing(arch, problem, self._values.allowed(problem.spec), known)

    def _space(self, turn: Turn, problem: Problem) -> Space:
        """The provider's space, with the variants that the problem has had. A final's winner must be among them."""
        space = turn.provider.space(turn.arch, problem.spec, self._values.allowed(problem.spec))
        tried = (result.config for result in self._store.history(turn.study(problem)))
        others = [config for config in tried if config not in space and self._values.usable(problem.spec, config)]
        return replace(space, points=[*space.points, *dict.fromkeys(map(space.point, others))])

    def search(self, turn: Turn, problems: Sequence[Problem], trials: int) -> None:
        """Searches each problem up to so many variants or for its share of the time, and holds its final."""
        due = [each for each in problems if (self._journal.get("cells", each) or {}).get("searched", 0) < trials]

        def search_one(problem: Problem) -> None:
            if turn.seconds_left < _SHORTEST_SEARCH_SECONDS:
                turn.complete = False
                return
            space = self._space(turn, problem)
            search = Search(turn, self._store, turn.study(problem), space)
            share = turn.seconds_left * turn.pool.size / (len(due) - due.index(problem))
            seconds = min(max(share, _SHORTEST_SEARCH_SECONDS), turn.seconds_left) - _FINAL_SECONDS
            outcome = search.run(Budget(trials, max(seconds, 1.0)), self._watch)
            in_full = len(outcome.trials) >= min(trials, len(space))
            turn.complete &= in_full
            self._record_cell(outcome, trials if in_full else len(outcome.trials))

        turn.for_each(due, search_one)

    def p_path(self, turn: Turn, problems: Sequence[Problem], trials: int, pairs: int) -> None:
        """Races the best variant of each path of P. Each path gets as many trials as the most tried one has had."""

        def compare(problem: Problem) -> None:
            if (self._journal.get("p_path", problem) or {}).get("least_trials", 0) >= trials:
                return
            paths = [result.config[P_PATH] for result in self._store.history(turn.study(problem))]
            equal = max([trials, *map(paths.count, set(paths))])
            allowed = self._values.allowed(problem.spec)
            found = ablate(turn, self._store, problem, P_PATH, allowed, equal, pairs, watch=self._watch)
            turn.require_open()
            self._journal.record("p_path", problem, {**found.to_json(), "least_trials": trials})
            self._say(f"{problem}: {P_PATH}: {spell(found.answer)}")

        turn.for_each(problems, compare)

    def packed(self, turn: Turn) -> None:
        """Checks packed batches whose O is small and lies at the very start of a fresh allocation."""

        def check(problem: Problem) -> None:
            if self._journal.get("packed", problem):
                return
            builds = [turn.prepare(problem, config) for config in packed_configs(self._values)]
            run, statuses = Run.start(turn.study(problem)), []
            for prepared in (build.result() for build in builds):
                verdict = prepared.verdict or turn.pool.check_at_allocation_start(problem, prepared.contender)
                result = turn.check(run.study, Prepared(prepared.artifact, verdict))
                turn.require_open()
                statuses.append(result.status)
                if result.status != "ok":
                    self._store.add(run, result)
                    self._watch(result)
            counts = {"variants": len(statuses), "passed": statuses.count("ok")}
            self._journal.record("packed", problem, {"problem": problem.to_json(), **counts})

        turn.for_each(PACKED, check)
