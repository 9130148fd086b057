"""What one knob is worth: in pairs that differ in nothing else, and with each value tuned on an equal budget."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fmhatune.catalog.space import Narrowing, Space, spell
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import Explanation, contrast
from fmhatune.measure.contender import DUEL, FINAL, Pace
from fmhatune.measure.ratio import Change, Interval, change, time_ratio
from fmhatune.records import Result, config_key
from fmhatune.search.context import TuningContext
from fmhatune.search.loop import Budget, Search, Watch
from fmhatune.store.results import Store
from fmhatune.workers.fork_server import WorkerLost
from fmhatune_kernels.family import Value
from fmhatune_kernels.problem import Problem

TIE, ONLY_ONE, UNDECIDED, NONE_PASSED = "tie", "only one is legal", "undecided", "no variant passed"


@dataclass(frozen=True)
class Entry:
    """One result in a comparison. `ratio` is its time over that of the comparison's first."""

    result: Result
    ratio: Interval

    @property
    def change(self) -> Change:
        return change(self.ratio)

    def to_json(self) -> dict[str, Any]:
        interval = self.ratio[1:] if self.result.evidence == "measured" else None
        return {"time_ratio": self.ratio.median, "interval": interval, "result": self.result.to_json()}


@dataclass(frozen=True)
class Ablation:
    """What one knob is worth.

    `bests` has each value's best, the fastest first. Each pair's first entry has the fastest's value. With no GPU,
    `models` has what the timing model says of each of the `bests`.
    """

    problem: Problem
    knob: str
    measured: bool
    trials: dict[Value, int]
    illegal: dict[Value, str]
    bests: list[Entry]
    pairs: list[list[Entry]]
    models: list[Explanation] = field(default_factory=list)

    def value(self, entry: Entry) -> Value:
        return entry.result.config[self.knob]

    def matched(self, value: Value) -> list[float]:
        return [other.ratio.median for _, other in self.pairs if self.value(other) == value]

    @property
    def answer(self) -> Value:
        """The best value, or why there is none."""
        if len(self.trials) == 1:
            return ONLY_ONE
        if not self.bests:
            return NONE_PASSED
        changes = {entry.change for entry in self.bests[1:]}
        return self.value(self.bests[0]) if changes <= {"slower"} else TIE if "same" in changes else UNDECIDED

    @property
    def reason(self) -> str | None:
        """Why, by the timing model: what limits the fastest, and what costs each other value more."""
        if not self.models:
            return None
        names = [f"{self.knob}={spell(self.value(entry))}" for entry in self.bests]
        sentences = [f"With {names[0]}, {self.models[0].verdict}."]
        for name, model in zip(names[1:], self.models[1:], strict=True):
            ratio = model.modelled_us / self.models[0].modelled_us
            sentences.append(f"{name} takes {ratio:.2f} times as long: {contrast(model, self.models[0])}.")
        return " ".join(sentences)

    def to_json(self) -> dict[str, Any]:
        ratios = {entry: self.matched(entry) for entry in self.trials}
        return {
            "problem": self.problem.to_json(),
            "knob": self.knob,
            "evidence": "measured" if self.measured else "emulated",
            "note": None if self.measured else "The ratios are estimates. Nothing was timed on a GPU.",
            "answer": self.answer,
            "reason": self.reason,
            "models": [model.to_json() for model in self.models],
            "illegal": [{"value": value, "reason": reason} for value, reason in self.illegal.items()],
            "bests": [
                {"value": self.value(e), "trials": self.trials[self.value(e)], **e.to_json()} for e in self.bests
            ],
            "matched": [
                {"value": value, "pairs": len(some), "time_ratio": statistics.geometric_mean(some)}
                for value, some in ratios.items()
                if some
            ],
            "pairs": [[entry.to_json() for entry in pair] for pair in self.pairs],
        }


def _side_by_side(context: TuningContext, results: Sequence[Result], pace: Pace, reorder: bool = False) -> list[Entry]:
    """Compares results on fresh samples, or by their estimates where there is no GPU. Empty if the worker is lost."""
    problem = results[0].study.problem
    if not context.gpu:
        results = sorted(results, key=lambda result: result.rank) if reorder else results
        ratios = [(results[0].estimated_tflops or 1) / (result.estimated_tflops or 1) for result in results]
        return [Entry(result, Interval(ratio, ratio, ratio)) for result, ratio in zip(results, ratios, strict=True)]
    try:
        contenders = [context.prepare(problem, result.config).result().contender for result in results]
        timed = list(zip(results, context.gpu.race(problem, contenders, pace), strict=True))
    except WorkerLost:
        return []
    if reorder:
        timed.sort(key=lambda each: each[1].time_us)
    fresh = [replace(result, time_us=timing.time_us, standing=None) for result, timing in timed]
    return [Entry(result, time_ratio(timing, timed[0][1])) for result, (_, timing) in zip(fresh, timed, strict=True)]


def _spaces(
    context: TuningContext, problem: Problem, knob: str, narrowing: Narrowing
) -> tuple[dict[Value, Space], Any]:
    knobs = context.provider.space(context.arch, problem.spec, narrowing).knobs
    if knob not in knobs:
        raise UsageError(f"unknown knob {knob!r}: the knobs are {', '.join(knobs)}")
    spaces, illegal = {}, {}
    for value in knobs[knob]:
        try:
            spaces[value] = context.provider.space(context.arch, problem.spec, {**narrowing, knob: [value]})
        except UsageError as error:
            illegal[value] = str(error)
    return spaces, illegal


def _pairs(
    context: TuningContext, knob: str, spaces: dict[Value, Space], sides: dict[Value, list[Result]], count: int
) -> list[list[Entry]]:
    """Races configs against twins that differ only in the knob.

    They come from both sides' best in turn, so that neither is always tried on the other's ground.
    """
    known = {config_key(result.config): result for side in sides.values() for result in side}
    (first, own), *others = sides.items()
    problem, pairs = own[0].study.problem, []
    for value, side in others:
        grounds = filter(None, itertools.chain.from_iterable(itertools.zip_longest(own, side)))
        twins = {config_key(a): (a, {**a, knob: value}) for a in ({**r.config, knob: first} for r in grounds)}
        legal = [(a, b) for a, b in twins.values() if a in spaces[first] and b in spaces[value]]
        for configs in legal[:count]:
            results = [known.get(config_key(config)) or context.try_config(problem, config)[0] for config in configs]
            if all(result.status == "ok" for result in results):
                pairs.append(_side_by_side(context, results, DUEL[context.timing]))
    return [pair for pair in pairs if pair]


def _models(context: TuningContext, bests: Sequence[Entry]) -> list[Explanation]:
    """What the timing model says of each, if they were all ranked by it."""
    results = [entry.result for entry in bests]
    if not context.emulator or not all(result.estimated_tflops for result in results):
        return []
    variants = [context.variant(result.study.problem, result.config) for result in results]
    return [context.emulator.model(context.provider.fetch(variant), results[0].study.problem) for variant in variants]


def ablate(
    context: TuningContext,
    store: Store,
    problem: Problem,
    knob: str,
    narrowing: Narrowing,
    trials: int,
    pairs: int,
    seed: int = 0,
    watch: Watch = lambda *_: None,
) -> Ablation:
    """Searches each value of the knob, and compares them.

    A value's budget is its first `trials` variants, stored or new.
    """
    store.database.require_writable()
    spaces, illegal = _spaces(context, problem, knob, narrowing)
    sides, counts = {}, {}
    for value, space in spaces.items():
        search = Search(context, store, context.study(problem, None, space.generator), space, seed)
        tried = search.run(Budget(trials if len(spaces) > 1 else 1), watch, final=False).trials[:trials]
        counts[value] = len(tried)
        if passed := [result for result in tried if result.status == "ok"]:
            sides[value] = sorted(passed, key=lambda result: (result.score_us or 0, result.rank))
    bests = _side_by_side(context, [side[0] for side in sides.values()], FINAL[context.timing], True) if sides else []
    sides = {(value := entry.result.config[knob]): sides[value] for entry in bests}
    matched = _pairs(context, knob, spaces, sides, pairs) if bests else []
    return Ablation(problem, knob, context.gpu is not None, counts, illegal, bests, matched, _models(context, bests))
