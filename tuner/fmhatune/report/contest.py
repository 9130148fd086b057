"""All that the views of one problem on one card are made from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fmhatune.records import PeerResult, Result
from fmhatune.report.scale import Scale
from fmhatune.search.worth import Worth, knob_worths
from fmhatune.store.browse import Tried
from fmhatune_kernels.family import GENERATOR

MOST_VARIANTS = 300


@dataclass(frozen=True)
class Contest:
    """The variants of every family that competed, as `browse.variants` gives them, and the peers of the last final."""

    db: Path
    scale: Scale
    tried: list[Tried]
    peers: list[PeerResult]

    @cached_property
    def variants(self) -> list[Result]:
        return [each.result for each in self.tried]

    @cached_property
    def passed(self) -> list[Result]:
        return [result for result in self.variants if result.status == "ok"]

    @cached_property
    def failed(self) -> list[Result]:
        return [result for result in self.variants if result.status != "ok"]

    @property
    def listed(self) -> list[Result]:
        """The variants that have a row in some table."""
        return [*self.passed[:MOST_VARIANTS], *self.failed[:MOST_VARIANTS]]

    @property
    def best(self) -> Result:
        return self.variants[0]

    @cached_property
    def ranks(self) -> dict[str, int]:
        """By id, each variant's place, from 1."""
        return {result.id: rank for rank, result in enumerate(self.variants, 1)}

    @cached_property
    def worths(self) -> list[Worth]:
        return knob_worths(self.passed)

    def unlike_the_best(self, result: Result) -> dict[str, object]:
        """The knobs in which a variant differs from the best. One of another family differs in all of them."""
        if result.generator != self.best.generator:
            return {GENERATOR: result.generator, **result.config}
        return {name: value for name, value in result.config.items() if self.best.config.get(name) != value}
