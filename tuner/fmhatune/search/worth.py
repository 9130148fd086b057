"""What each knob is worth among a problem's variants, as the share of speed that the worse choice costs."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fmhatune.records import Result
from fmhatune_kernels.family import GENERATOR, Value

Pair = tuple[Result, Result]  # The faster one is first.


def speed_of(result: Result) -> float:
    """TFLOP/s: measured if it was timed, or else modelled. 0 if it has neither."""
    return (result.tflops if result.study.gpu else result.estimated_tflops) or 0.0


def loss(pair: Pair) -> float:
    """The share of the faster one's speed that the slower one lacks."""
    faster, slower = pair
    return 1 - speed_of(slower) / speed_of(faster)


def value_in(result: Result, knob: str) -> Value:
    return result.generator if knob == GENERATOR else result.config[knob]


@dataclass(frozen=True)
class Worth:
    """What one knob costs.

    `pairs` are the variants that differ in this knob alone. `bests` has the best variant with each value, the fastest
    first, and those may differ in other knobs too.
    """

    knob: str
    pairs: list[Pair]
    bests: list[Result]

    @property
    def best_against_best(self) -> float:
        return loss((self.bests[0], self.bests[1]))

    @property
    def effect(self) -> float:
        """The median loss in the matched pairs, or with no pair, best against best."""
        return statistics.median(map(loss, self.pairs)) if self.pairs else self.best_against_best

    def to_json(self) -> dict[str, Any]:
        best, runner_up = (value_in(result, self.knob) for result in self.bests[:2])
        figures = {"effect": self.effect, "pairs": len(self.pairs), "best_against_best": self.best_against_best}
        evidence = "measured" if self.bests[0].study.gpu else "modelled"
        return {"knob": self.knob, **figures, "best": best, "runner_up": runner_up, "evidence": evidence}


def _best_of_each_value(ranked: Iterable[Result], knob: str) -> list[Result]:
    bests: dict[Value, Result] = {}
    for result in ranked:
        bests.setdefault(value_in(result, knob), result)
    return list(bests.values())


def _matched_pairs(ranked: Iterable[Result], knob: str) -> list[Pair]:
    alike: dict[frozenset[tuple[str, Value]], list[Result]] = {}
    for result in ranked:
        alike.setdefault(frozenset(result.config.items()) - {(knob, result.config[knob])}, []).append(result)
    return [pair for twins in alike.values() for pair in itertools.combinations(twins, 2)]


def knob_worths(variants: Sequence[Result]) -> list[Worth]:
    """The worth of each knob that took several values, the largest first.

    `variants` are distinct and placed, the fastest first. The knobs are those of the winner's generator, and the choice
    of generator counts as one more.
    """
    if not (ranked := [result for result in variants if speed_of(result)]):
        return []
    own = [result for result in ranked if result.generator == ranked[0].generator]
    worths = [Worth(GENERATOR, [], _best_of_each_value(ranked, GENERATOR))]
    for knob in ranked[0].config:
        if knob != GENERATOR:
            with_knob = [result for result in own if knob in result.config]
            worths.append(Worth(knob, _matched_pairs(with_knob, knob), _best_of_each_value(with_knob, knob)))
    return sorted((worth for worth in worths if worth.bests[1:]), key=lambda worth: -worth.effect)
