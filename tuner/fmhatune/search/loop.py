"""The search of one problem: propose, build ahead, check, time against the leader, store."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fmhatune.catalog.families import on_card
from fmhatune.catalog.space import Space
from fmhatune.estimate.untuned import untuned_config
from fmhatune.measure.contender import REMATCH, TRIAL, Contender
from fmhatune.measure.ratio import Interval, time_ratio
from fmhatune.records import PeerResult, Result, Study, config_key
from fmhatune.search.context import Prepared, TuningContext
from fmhatune.search.final import Final, disturbance, run_final
from fmhatune.search.proposer import Proposer
from fmhatune.search.twins import next_twins, trials_for_twins
from fmhatune.store.results import Race, Run, Store
from fmhatune.workers.fork_server import WorkerLost
from fmhatune.workers.threads import in_background
from fmhatune_kernels.family import Config, Family

GPU_TRIALS, EMULATED_TRIALS = 64, 16
_FINALISTS = 4
_FEWEST_TO_SETTLE = 12
_EXPLORING = 0.9  # of a time limit. The rest is for the leader's twins.
_VAGUE = 0.02  # the width of a trial's interval

# Hears of each result, with how many there are and how many there will be.
Watch = Callable[[Result, int, int], None]


@dataclass(frozen=True)
class Budget:
    """When a search stops.

    `trials` counts distinct variants, stored ones included. With neither limit there is a default number.
    """

    trials: int | None = None
    seconds: float | None = None
    until_settled: bool = False  # Stop sooner if more trials are unlikely to help.


@dataclass(frozen=True)
class Outcome:
    """What a search found. `trials` are in the order in which they were tried, and `new` of them come from this run."""

    study: Study
    trials: list[Result]
    new: int
    peers: list[PeerResult] = field(default_factory=list)

    @property
    def best(self) -> Result | None:
        return min((trial for trial in self.trials if trial.status == "ok"), key=lambda r: r.rank, default=None)

    @property
    def tied(self) -> list[Result]:
        """The finalists that the race could not tell from the best."""
        return [trial for trial in self.trials if trial.standing and trial.standing.tied and trial is not self.best]

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": self.study.problem.to_json(),
            "best": self.best and self.best.to_json(),
            "tied": [dict(trial.config) for trial in self.tied],
            "trials": [trial.to_json() for trial in self.trials],
            "peers": [peer.to_json() for peer in self.peers],
        }


def _vague_win(ratio: Interval) -> bool:
    """Whether a win is too unsure to stand without a rematch.

    Later scores build on a new leader's, so luck would add up until it kept the best out of the final.
    """
    return ratio.median < 1 and ratio.high - ratio.low > _VAGUE


class Search:
    """The trials of one family on one problem."""

    def __init__(self, context: TuningContext, store: Store, study: Study, space: Space, seed: int = 0) -> None:
        self._context, self._store, self.study, self._space, self._seed = context, store, study, space, seed
        self._run = Run.start(study, seed, context.gpu.versions(study.problem) if context.gpu else None)
        self._stored = [replace(result, stale=None) for result in store.history(study)]
        # After a merge a variant may be there twice. It counts once, as its better result.
        self._results = {config_key(result.config): result for result in self._stored if result.config in space}
        for result in sorted(self._stored, key=lambda result: result.rank, reverse=True):
            if result.config in space:
                self._results[config_key(result.config)] = result

    def run(
        self, budget: Budget, watch: Watch = lambda *_: None, final: bool = True, rivals: Sequence["Search"] = ()
    ) -> Outcome:
        """Tries variants and holds the final race.

        `rivals` are other families' searches of the problem: each gets the budget, and all share the final. With no
        `final`, no trials are kept for the leader's twins, and the outcome has the trials' raw readings.
        """
        searches = [self, *rivals]
        before = sum(len(search._results) for search in searches)
        for search in searches:
            search._try_variants(budget, watch, twins=final)
        peers = self._hold_final(searches) if self._context.gpu and final else []
        trials = [result for search in searches for result in search._results.values()]
        return Outcome(self.study, self._store.placed(trials) if final else trials, len(trials) - before, peers)

    def try_each(self, configs: Sequence[Config], watch: Watch = lambda *_: None) -> list[Result]:
        """Gives the results of these configs of its space, and tries those that have none.

        Every card takes part in the gate, so that kernels which hang do so side by side.
        """

        def checked(build: Future[Prepared]) -> tuple[Result, Prepared]:
            prepared = build.result()
            self._context.require_open()
            return self._context.check(self.study, prepared), prepared

        new = {config_key(config): config for config in configs if config_key(config) not in self._results}
        checks = [in_background(checked, self._context.prepare(self.study.problem, each)) for each in new.values()]
        for done, check in enumerate(as_completed(checks), 1):
            result, race = self._timed(*check.result(), next(self._ranked(), None))
            self._keep(result, race)
            watch(result, done, len(checks))
        return [self._results[config_key(config)] for config in configs]

    def _keep(self, result: Result, race: Race) -> None:
        self._context.require_open()
        self._store.add(self._run, result, race)
        self._results[config_key(result.config)] = result

    def _try_variants(self, budget: Budget, watch: Watch, twins: bool) -> None:
        """Explores, tries the leader's twins, and explores again with whatever they leave of the budget."""
        usual = GPU_TRIALS if self._context.gpu else EMULATED_TRIALS
        goal = min(budget.trials or (len(self._space) if budget.seconds else usual), len(self._space))
        start, seconds = time.monotonic(), budget.seconds or math.inf

        def report(result: Result) -> None:
            watch(result, len(self._results), goal)

        tries_everything = goal == len(self._space) and not (budget.seconds or budget.until_settled)
        kept = trials_for_twins(min(goal, budget.trials or usual)) if twins and not tries_everything else 0
        settled = self._explore(goal - kept, start + seconds * (_EXPLORING if kept else 1), budget, report)
        self._try_twins(min(goal, len(self._results) + kept), start + seconds, report)
        if not settled:
            self._explore(goal, start + seconds, budget, report)

    def _family(self) -> Family | None:
        family, gpu = self._context.family(self._space.generator), self._context.gpu
        return on_card(family, gpu.card.sm_count) if family and gpu else family  # The card may be another host's.

    def _untuned(self) -> list[Config]:
        """The shape's untuned config, in a search on a GPU. It may lead by its energy, which no trial can see."""
        family = self._family()
        return [untuned_config([family], self.study.problem)] if family and self._context.gpu else []

    def _out_of_time(self, deadline: float) -> bool:
        return bool(self._results) and time.monotonic() > deadline

    def _explore(self, goal: int, deadline: float, budget: Budget, report: Callable[[Result], None]) -> bool:
        """Tries what the sampler proposes. Returns whether it stopped because more trials are unlikely to help."""
        if len(self._results) >= goal or self._out_of_time(deadline):
            return False
        history = list(self._results.values())
        proposer = Proposer(self._store, self.study, self._space, self._family(), history, self._seed, self._untuned())

        def settled() -> bool:
            return budget.until_settled and proposer.settled and len(self._results) >= _FEWEST_TO_SETTLE

        proposals = (proposer.propose() for _ in range(goal - len(history)))
        for result in self._in_turn(proposals, lambda: settled() or self._out_of_time(deadline)):
            proposer.learn(result)
            report(result)
        return settled()

    def _try_twins(self, goal: int, deadline: float, report: Callable[[Result], None]) -> None:
        while (room := goal - len(self._results)) > 0 and not self._out_of_time(deadline):
            passed = [result for result in self._results.values() if result.status == "ok"]
            leader = min(passed, key=lambda result: (result.score_us or math.inf, result.rank), default=None)
            tried = {self._space.point(result.config) for result in self._results.values()}
            # Under a time limit the P path's pair goes first, since there may be no time for it later.
            room = room if deadline == math.inf else min(room, 1)
            if not (leader and (twins := next_twins(self._space, leader.config, tried, room))):
                return
            for result in self._in_turn(iter(twins), lambda: self._out_of_time(deadline)):
                report(result)

    def _in_turn(self, configs: Iterator[Config], stop: Callable[[], bool]) -> Iterator[Result]:
        """Builds configs ahead of the device, and judges and stores them. It starts no trial while `stop` says so."""
        context = self._context
        ahead: deque[Future[Prepared]] = deque()
        judging: deque[Future[tuple[Result, Race]]] = deque()
        while True:
            leader = next(self._ranked(), None)
            width = context.gpu.width if context.gpu and leader else 1  # The first trial sets the scale for the rest.
            room = max(context.lookahead + width - 1 - len(ahead) - len(judging), 0)
            ahead.extend(context.prepare(self.study.problem, config) for config in itertools.islice(configs, room))
            while ahead and len(judging) < width and not stop():
                judging.append(in_background(self._judge, ahead.popleft(), leader))
            if not judging:
                break
            # In the order proposed, so that a seed decides the search and the builds' speeds do not.
            result, race = judging.popleft().result()
            self._keep(result, race)
            yield result
        for build in ahead:
            build.cancel()

    def _ranked(self) -> Iterator[Result]:
        """The study's results that were timed and can be run again, by their drift-free score.

        Narrowing hides none of them.
        """
        known = {result.id: result for result in (*self._stored, *self._results.values())}.values()
        timed = sorted((result for result in known if result.score_us), key=lambda result: result.score_us or 0)
        return (r for r in timed if self._context.provider.offers(self._context.variant(self.study.problem, r.config)))

    def _contender(self, result: Result) -> Contender:
        return Prepared(
            self._context.provider.fetch(self._context.variant(self.study.problem, result.config))
        ).contender

    def _judge(self, build: Future[Prepared], leader: Result | None) -> tuple[Result, Race]:
        prepared = build.result()
        return self._timed(self._context.check(self.study, prepared), prepared, leader)

    def _timed(self, result: Result, prepared: Prepared, leader: Result | None) -> tuple[Result, Race]:
        """The gate's result with its time against the leader, if it passed and there is a GPU."""
        if result.status != "ok" or not self._context.gpu:
            return result, ()
        rival = self._contender(leader) if leader else prepared.contender  # The first races a copy of itself.
        race = partial(self._context.gpu.race, self.study.problem, [prepared.contender, rival])
        try:
            own, other = race(TRIAL[self._context.timing])
            if leader and _vague_win(time_ratio(own, other)):
                own, other = race(REMATCH[self._context.timing])
        except WorkerLost as lost:
            return replace(result, status=lost.status, detail=f"while being timed: {lost}"), ()
        score = leader.score_us * time_ratio(own, other).median if leader and leader.score_us else own.time_us
        result = replace(result, time_us=own.time_us, score_us=score, detail=disturbance(own))
        return result, [(result, own), (leader or result, other)]

    def _entrants(self) -> list[Result]:
        """The finalists: the best by score, and those that a newcomer must beat, which are the default, the untuned
        config and the last final's winner.
        """
        ranked = list(self._ranked())
        mine = [result for result in ranked if self._results.get(config_key(result.config)) is result]
        usual = [self._space.default, *self._untuned()]
        defaults = [result for result in mine if result.config in usual]
        holder = sorted((result for result in ranked if result.finalist), key=lambda result: result.rank)[:1]
        entrants = {config_key(result.config): result for result in (*holder, *mine[:_FINALISTS], *defaults)}
        return list(entrants.values()) if mine else []

    def _hold_final(self, searches: Sequence["Search"]) -> list[PeerResult]:
        if not (entrants := [result for search in searches for result in search._entrants()]):
            return []
        final = run_final(self._context, entrants, self._space.default, energy=True)
        revised = {key: result for search in searches for key, result in search._revised_by(final).items()}
        winners_run = next(search._run for search in searches if search.study == final.ours[0].study)
        self._context.require_open()
        self._store.add_final(winners_run, list(revised.values()), final.peers, final.timings)
        for search in searches:
            search._results = {key: revised.get(result.id, result) for key, result in search._results.items()}
        return final.peers

    def _revised_by(self, final: Final) -> dict[str, Result]:
        """The results of this study that a final race changes, by id."""
        raced = [result for result in final.ours if result.study == self.study]
        # Earlier finalists were timed on another day. Their winner keeps its place only if it could not be run.
        earlier = sorted((result for result in self._stored if result.finalist), key=lambda result: result.rank)
        if earlier and earlier[0].config not in [result.config for result in raced]:
            del earlier[0]
        return {result.id: replace(result, standing=None) for result in earlier} | {each.id: each for each in raced}
