"""A database as it stood when it was first looked at, and every view of it. The three fronts show nothing else."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pandas

from fmhatune.catalog.families import current_family
from fmhatune.compare.unpaired import compare_studies
from fmhatune.errors import UsageError
from fmhatune.estimate.explanation import Explanation
from fmhatune.host import machine
from fmhatune.records import PeerResult, Result, Study
from fmhatune.report import commands, knobs, names, overview, problem, variant, why
from fmhatune.report.answer import answer
from fmhatune.report.contest import Contest
from fmhatune.report.parts import BANNERS, Kind, Section
from fmhatune.report.parts import knobs as spelt
from fmhatune.report.scale import Scale
from fmhatune.store import browse
from fmhatune.store.flatten import flatten
from fmhatune.store.results import Store
from fmhatune.store.staleness import staleness

_MOST_OTHERS = 10
_KEPT_CONTESTS = 64


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


@dataclass(frozen=True)
class Card:
    """The studies that may be ranked together: of one GPU, timing mode, label and state of the kernels' source.

    `rivals` has each problem's studies by its id, one for each family that competed. The latest problem is first.
    """

    id: str
    rivals: dict[str, list[Study]]

    @cached_property
    def studies(self) -> dict[str, Study]:
        return {key: studies[0] for key, studies in self.rivals.items()}

    @cached_property
    def _any(self) -> Study:
        return next(iter(self.studies.values()))

    @cached_property
    def kind(self) -> Kind:
        return "emulated" if not self._any.gpu else "stale" if staleness(self._any) else "measured"

    @property
    def name(self) -> str:
        study = self._any
        emulated = f"{'Hopper' if study.arch == 'sm90' else 'Blackwell'} ({study.arch}) in the emulator"
        parts = [study.gpu or emulated, study.how_timed, study.family, study.label]
        versions = [study.source_hash[:6], f"DSL {study.dsl_version}", *[f"driver {study.driver}"] * bool(study.driver)]
        return ", ".join(filter(None, [*parts, staleness(study) and f"stale ({', '.join(versions)})"]))

    @property
    def banner(self) -> str:
        reason = staleness(self._any)
        return BANNERS[self.kind] + (f" Stale by {reason}." if reason else "")

    @property
    def order(self) -> tuple[int, bool, bool]:
        """A key that puts measured cards first: this machine's, and then those that have the README's problem."""
        is_here = any(card.name == self._any.gpu for card in machine.cards())
        return list(BANNERS).index(self.kind), not is_here, self.studies[self.first].problem != commands.FIRST_PROBLEM

    @property
    def first(self) -> str:
        """The id of the problem to open on: the README's if the card has it, and otherwise the latest."""
        readmes = (key for key, study in self.studies.items() if study.problem == commands.FIRST_PROBLEM)
        return next(readmes, next(iter(self.studies)))

    def problems(self, most: int | None = None) -> dict[str, str]:
        """The full names of the card's latest problems, by id, in the order of their shapes."""
        latest = list(dict.fromkeys([self.first, *self.studies]))[:most]
        return {
            key: str(self.studies[key].problem) for key in sorted(latest, key=lambda k: self.studies[k].problem.order)
        }

    def short_names(self, most: int | None = None) -> dict[str, str]:
        return {key: names.short_name(self.studies[key].problem) for key in self.problems(most)}

    def to_json(self, most: int | None = None) -> dict[str, Any]:
        """`names` and each part's `of_each` are in the order of `problems`."""
        about = {"id": self.id, "name": self.name, "kind": self.kind, "banner": self.banner, "first": self.first}
        problems = self.problems(most)
        shapes = [self.studies[key].problem for key in problems]
        choices = {"names": list(map(names.short_name, shapes)), "parts": names.parts_of(shapes)}
        return {**about, "problems": list(problems.items()), **choices, "left_out": len(self.studies) - len(problems)}


class Views:
    """`modelled` holds explanations by result id, beside the stored ones. `model` adds to it."""

    def __init__(self, db: Path | str, modelled: dict[str, Explanation] | None = None) -> None:
        self.store = Store(db)
        self.stamp = browse.stamp(self.store)
        self.modelled = {} if modelled is None else modelled
        self.contest = lru_cache(_KEPT_CONTESTS)(self._read_contest)

    @property
    def empty(self) -> Section:
        """What to show while there is no card."""
        note = "Run a search to fill the database. With no GPU it checks kernels in the emulator and gives estimates."
        return Section("There are no results yet", note, commands=[commands.first_search(self.store.database.path)])

    @cached_property
    def _card_ids(self) -> dict[Study, str]:
        """Each study's card, with the latest study first.

        Families that compete have a source hash each, so a card takes those of all the current families. Of a user's
        own, which are not at hand, the latest count as current.
        """
        generators, latest, ids = browse.generators(self.store), dict[str, str](), {}
        for study in browse.studies(self.store):
            conditions = str({**vars(study), "problem": None, "source_hash": None})
            own_latest = latest.setdefault(conditions + generators[study.source_hash], study.source_hash)
            current = own_latest == study.source_hash if study.family else current_family(study.arch, study.source_hash)
            ids[study] = _short(conditions if current else conditions + study.source_hash)
        return ids

    @cached_property
    def cards(self) -> dict[str, Card]:
        """The cards by id: in their `order`, and then by their latest run."""
        grouped: dict[str, dict[str, list[Study]]] = {}
        for study, card in self._card_ids.items():
            grouped.setdefault(card, {}).setdefault(_short(f"{card} {study.problem}"), []).append(study)
        cards = sorted((Card(*each) for each in grouped.items()), key=lambda card: card.order)
        return {card.id: card for card in cards}

    @cached_property
    def _card_of(self) -> dict[str, Card]:
        return {key: card for card in self.cards.values() for key in card.rivals}

    def key_of(self, study: Study) -> str:
        """The id of a study's problem on its card."""
        return _short(f"{self._card_ids[study]} {study.problem}")

    @cached_property
    def _bests(self) -> dict[Study, Result]:
        return {best.study: best for best in self.store.bests({})}

    @cached_property
    def _peers(self) -> dict[Study, list[PeerResult]]:
        return browse.peers(self.store)

    def _read_contest(self, key: str) -> Contest:
        card = self._card_of[key]
        if not (tried := browse.variants(self.store, card.rivals[key])):
            raise UsageError(f"the database {self.store.database.path} holds a run with no result")
        best = tried[0].result
        peers = self._peers.get(best.study, [])
        return Contest(self.store.database.path, Scale.of(card.kind, best), tried, peers)

    def overview(self, card: str) -> list[Section]:
        bests = []
        for key, studies in self.cards[card].rivals.items():
            if passed := [self._bests[study] for study in studies if study in self._bests]:
                best = min(passed, key=lambda result: result.rank)
                scale = Scale.of(self.cards[card].kind, best)
                bests.append(overview.Best(key, scale, best, self._peers.get(best.study, [])))
        return overview.overview(bests)

    def frame(self, card: str | None) -> pandas.DataFrame:
        """A card's rows of `fmhatune.results`, after each one's problem, kind, and speed as the views show it."""
        contests = [self.contest(key) for key in self.cards[card].problems()] if card else []
        shown = []
        for contest in contests:
            scale = contest.scale
            about = names.short_name(scale.study.problem), names.kind_of(scale.study.problem)
            shown += [(*about, scale.speed(result), scale.label) for result in contest.variants]
        columns, rows = flatten([result for contest in contests for result in contest.variants])
        first = pandas.DataFrame(shown, columns=["problem", "kind", "speed", "unit"]).astype({"speed": float})
        return pandas.concat([first, pandas.DataFrame(rows, columns=columns)], axis="columns")

    def _explanations(self, ids: list[str]) -> dict[str, Explanation]:
        return browse.explanations(self.store, ids) | self.modelled

    def answer(self, key: str) -> Section:
        """A problem's best config, its speed and its lead over the peers."""
        contest = self.contest(key)
        return answer(contest, self._explanations([contest.best.id]).get(contest.best.id))

    def problem(self, key: str) -> list[Section]:
        """Every section on a problem. The first is its `answer`."""
        contest = self.contest(key)
        explanations = self._explanations([contest.best.id, *(r.id for each in contest.worths for r in each.bests[:2])])
        best, explanation = contest.best, explanations.get(contest.best.id)
        if not contest.passed:
            return [answer(contest, None), problem.failures(contest), problem.next_steps(contest)]
        return [
            answer(contest, explanation),
            why.section(best, explanation, contest.db),
            knobs.knob_worth(contest),
            *knobs.p_path(contest, explanations),
            problem.variants(contest),
            problem.failures(contest),
            self._against_others(key, best),
            problem.next_steps(contest),
        ]

    @cached_property
    def _bests_by_place(self) -> dict[tuple[Any, ...], list[Result]]:
        places: dict[tuple[Any, ...], list[Result]] = {}
        for study, best in self._bests.items():
            places.setdefault((study.problem, study.arch, study.gpu, study.how_timed), []).append(best)
        return places

    def _against_others(self, key: str, best: Result) -> Section:
        study, winners = best.study, dict[str, Result]()
        same_place = self._bests_by_place.get((study.problem, study.arch, study.gpu, study.how_timed), [])
        for other in sorted(same_place, key=lambda result: result.rank):
            if other.study in self._card_ids and self.key_of(other.study) != key:
                winners.setdefault(self.key_of(other.study), other)
        others = dict(list(winners.items())[:_MOST_OTHERS])
        rows = [
            [self._card_of[each].name, *compare_studies(self.store, other, best).cells()[1:]]
            for each, other in others.items()
        ]
        headings = ["against", "this one is", "time over the other's", "interval", "registers", "spill bytes", "note"]
        note = "Unpaired: the runs were timed apart." if rows else "There is none on this card. Name runs with --label."
        table = pandas.DataFrame(rows, columns=headings, index=list(others))
        return Section("Against other runs of this problem", note, [], [table], anchor="others", links="problem")

    def variants(self, key: str) -> dict[str, str]:
        """The names of a problem's variants by id, the best first."""
        contest = self.contest(key)

        def name(result: Result) -> str:
            if result.status != "ok":
                return f"{result.status}: {spelt(result.config)}"
            return f"{contest.ranks[result.id]}. {spelt(contest.unlike_the_best(result)) or 'the best'}"

        return {result.id: name(result) for result in contest.listed}

    def _result(self, key: str, result_id: str) -> Result:
        contest = self.contest(key)
        return contest.variants[contest.ranks[result_id] - 1]

    def each_variant(self, key: str, result_ids: Iterable[str]) -> dict[str, list[Section]]:
        """The sections on each of several variants, by id."""
        results = {each: self._result(key, each) for each in result_ids}
        timings, explanations = browse.own_timings(self.store, list(results)), self._explanations(list(results))
        return {
            each: variant.variant(self.contest(key), result, timings.get(each), explanations.get(each))
            for each, result in results.items()
        }

    def variant(self, key: str, result_id: str) -> list[Section]:
        return self.each_variant(key, [result_id])[result_id]

    def model(self, key: str, result_id: str) -> None:
        """Compiles a variant and runs the timing model on it, so that its views say why it is as fast as it is."""
        from fmhatune.search.context import TuningContext

        if not why.can_model(result := self._result(key, result_id)):
            raise UsageError("only a variant that passed with today's built-in kernels can be modelled from here")
        with TuningContext.open(result.study.arch, jobs=1, emulate=True) as context:
            artifact = context.provider.fetch(context.variant(result.study.problem, result.config))
            if artifact.error:
                raise UsageError(f"the variant does not build: {artifact.error}")
            assert context.emulator
            self.modelled[result_id] = context.emulator.model(artifact, result.study.problem)
