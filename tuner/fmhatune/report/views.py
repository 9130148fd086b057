"""A database as it stood when it was first looked at, and every view of it. The three fronts show nothing else."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas

from fmhatune.compare.unpaired import compare_studies
from fmhatune.records import Result, Study
from fmhatune.report import overview, problem, variant
from fmhatune.report.parts import BANNERS, Kind, Section
from fmhatune.store import browse
from fmhatune.store.results import Store
from fmhatune.store.staleness import staleness

EMPTY = Section(
    "There are no results yet",
    "Run a search to fill the database. With no GPU it checks kernels in the emulator and gives estimates.",
    code="tune fmha --hd 64 --seq 4096",
)
_MOST_OTHERS = 10


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _card_of(study: Study) -> str:
    return _short(str({**vars(study), "problem": None}))


@dataclass(frozen=True)
class Card:
    """The studies that may be ranked together: of one GPU, timing mode, label and kernel source. Latest first."""

    id: str
    studies: dict[str, Study]

    @cached_property
    def _any(self) -> Study:
        return next(iter(self.studies.values()))

    @cached_property
    def kind(self) -> Kind:
        return "emulated" if not self._any.gpu else "stale" if staleness(self._any) else "measured"

    @property
    def name(self) -> str:
        study = self._any
        parts = [study.gpu or f"{study.arch} in the emulator", study.timing, study.family, study.label]
        stale = staleness(study) and f"stale ({study.source_hash[:6]}, DSL {study.dsl_version}, driver {study.driver})"
        return ", ".join(filter(None, [*parts, stale]))

    @property
    def banner(self) -> str:
        return f"{BANNERS[self.kind]} {staleness(self._any) or ''}".strip()

    def problems(self, most: int | None = None) -> dict[str, str]:
        """The names of the card's latest problems, by id, in the order of their shapes."""
        latest = sorted(list(self.studies.items())[:most], key=lambda each: each[1].problem.order)
        return {key: str(study.problem) for key, study in latest}

    def to_json(self, most: int | None = None) -> dict[str, Any]:
        about = {"id": self.id, "name": self.name, "kind": self.kind, "banner": self.banner}
        problems = list(self.problems(most).items())
        return {**about, "problems": problems, "left_out": len(self.studies) - len(problems)}


class Views:
    def __init__(self, db: Path | str) -> None:
        self.store = Store(db)
        self.stamp = browse.stamp(self.store)
        self._last: tuple[str, list[Result]] = "", []

    @cached_property
    def _studies(self) -> dict[str, Study]:
        return {_short(str(study)): study for study in browse.studies(self.store)}

    @cached_property
    def cards(self) -> dict[str, Card]:
        """The cards by id: measured ones first, and then by their latest run."""
        grouped: dict[str, dict[str, Study]] = {}
        for key, study in self._studies.items():
            grouped.setdefault(_card_of(study), {})[key] = study
        cards = sorted((Card(*each) for each in grouped.items()), key=lambda card: list(BANNERS).index(card.kind))
        return {card.id: card for card in cards}

    @cached_property
    def _bests(self) -> dict[Study, Result]:
        return {best.study: best for best in self.store.bests({})}

    @cached_property
    def _peers(self) -> overview.Peers:
        return browse.peers(self.store)

    def _trials(self, key: str) -> list[Result]:
        if (last := self._last)[0] != key:
            last = self._last = key, self.store.history(self._studies[key])
        return last[1]

    def _kind(self, key: str) -> Kind:
        return self.cards[_card_of(self._studies[key])].kind

    def overview(self, card: str) -> list[Section]:
        studies = self.cards[card].studies.values()
        return overview.overview(
            self.cards[card].kind, [self._bests[s] for s in studies if s in self._bests], self._peers
        )

    def _ranked(self, key: str) -> list[Result]:
        return sorted(self._trials(key), key=lambda result: result.rank)[: problem.MOST_VARIANTS]

    def problem(self, key: str) -> list[Section]:
        study, kind, trials = self._studies[key], self._kind(key), self._trials(key)
        if not (passed := [result for result in self._ranked(key) if result.status == "ok"]):
            return [problem.failures(study, trials)]
        ranked = problem.entries(passed, browse.own_timings(self.store, [result.id for result in passed]))
        sections = [
            problem.variants(kind, ranked, trials),
            problem.p_path(kind, ranked),
            problem.knob_worth(kind, ranked),
        ]
        return [*sections, problem.failures(study, trials), self._against_others(passed[0])]

    def _against_others(self, best: Result) -> Section:
        def place(study: Study) -> tuple[Any, ...]:
            return study.problem, study.arch, study.gpu, study.timing

        others = [r for study, r in self._bests.items() if study != best.study and place(study) == place(best.study)]
        rows = []
        for other in others[-_MOST_OTHERS:]:
            card = self.cards.get(_card_of(other.study))
            rows.append([card and card.name, *compare_studies(self.store, other, best).cells()[1:]])
        headings = ["against", "this one is", "time over the other's", "interval", "registers", "spill bytes", "note"]
        note = "Unpaired: the runs were timed apart." if rows else "There is none on this card. Name runs with --label."
        return Section("Against other runs of this problem", note, [], [pandas.DataFrame(rows, columns=headings)])

    def variants(self, key: str) -> dict[str, str]:
        """The names of a problem's variants by id, the best first."""
        ranked = self._ranked(key)
        names = (problem.knobs(r.config, ranked[0].config) or "the best" for r in ranked)
        return {
            r.id: f"{rank}. {name}" if r.status == "ok" else f"{r.status}: {problem.knobs(r.config)}"
            for rank, (r, name) in enumerate(zip(ranked, names, strict=True), 1)
        }

    def variant(self, key: str, result_id: str) -> list[Section]:
        result = {trial.id: trial for trial in self._trials(key)}[result_id]
        return variant.variant(self._kind(key), result, browse.own_timings(self.store, [result_id]).get(result_id))
