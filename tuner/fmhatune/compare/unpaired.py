"""Stored results from separate runs, between which the card will have drifted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fmhatune.compare.comparison import Comparison, drifts
from fmhatune.errors import UsageError
from fmhatune.measure.ratio import MIN_EFFECT, RISK, Interval, change, median_interval, time_ratio
from fmhatune.records import Result, config_key
from fmhatune.store.results import Filters, Store
from fmhatune_kernels.problem import Problem

# How far one kernel's time may move between runs, alone and as a ratio to a peer that raced it in both.
DRIFT, DRIFT_BESIDE_A_PEER = 0.03, 0.005


@dataclass(frozen=True)
class Side:
    name: str
    store: Store
    filters: Filters

    def latest(self) -> dict[Problem, list[Result]]:
        """Each problem's studies, the latest first, by their best results. One in which none passed has its first."""
        studies = {result.study: result for result in self.store.results(self.filters)[::-1]}
        bests = {best.study: best for best in self.store.bests(self.filters)}
        found: dict[Problem, list[Result]] = {}
        for study, any_result in studies.items():
            found.setdefault(study.problem, []).append(bests.get(study, any_result))
        return found


def _place(result: Result) -> dict[str, str | None]:
    return {"arch": result.study.arch, "gpu": result.study.gpu, "timing": result.study.how_timed}


def _match(olds: Sequence[Result], news: Sequence[Result]) -> tuple[Result, Result]:
    for new in news:
        if old := next((old for old in olds if _place(old) == _place(new)), None):
            return old, new
    old_place, new_place = _place(olds[0]), _place(news[0])
    name = next(name for name in old_place if old_place[name] != new_place[name])
    raise UsageError(f"A and B cannot be compared, as their {name} differs: {old_place[name]} and {new_place[name]}")


def _ratio(a: Side, old: Result, b: Side, new: Result, risk: float) -> tuple[Interval, str]:
    (before, peers_before), (after, peers_after) = a.store.last_race(old), b.store.last_race(new)
    # Only torch's own peers have their version in their name. Any other may have changed between the runs.
    steady = (name for name in sorted(peers_before) if name.startswith(("cudnn ", "flash ")) and ".py" not in name)
    if peer := next((name for name in steady if name in peers_after), None):
        x, y = time_ratio(before, peers_before[peer], risk / 2), time_ratio(after, peers_after[peer], risk / 2)
        drift, note = DRIFT_BESIDE_A_PEER, f"each as a ratio to {peer}"
    else:
        x, y = median_interval(before.samples_us, risk / 2), median_interval(after.samples_us, risk / 2)
        drift, note = DRIFT, f"with {DRIFT:.0%} allowed for the card's drift"
    return Interval(y.median / x.median, y.low / x.high / (1 + drift), y.high / x.low * (1 + drift)), note


def _compare(a: Side, old: Result, b: Side, new: Result, risk: float, effect: float) -> Comparison:
    before, after = (
        {config_key(r.config): r for r in side.store.history(best.study)} for side, best in ((a, old), (b, new))
    )
    changed = drifts(*({key: (r.config, r.resources) for key, r in side.items()} for side in (before, after)))
    so_far = Comparison(new.study.problem, "undecided", old, new, drifts=changed)
    for key, result in after.items():
        was = before[key].status if key in before else None
        if result.status != "ok" and (
            was == "ok" or new.status != "ok" or (result.status == "wrong" and was != "wrong")
        ):
            return replace(so_far, verdict="wrong", b=result, note=f"a variant of B: {result.status}: {result.detail}")
    if old.time_us is None or new.time_us is None:
        return replace(so_far, note="not timed" if old.status == "ok" else "A has none that passes")
    ratio, note = _ratio(a, old, b, new, risk)
    return replace(so_far, verdict=change(ratio, effect), ratio=ratio, note=note)


def compare_studies(store: Store, old: Result, new: Result) -> Comparison:
    """Compares two studies of one problem, card and timing mode, by their best results."""
    side = Side("", store, {})
    return _compare(side, old, side, new, RISK, MIN_EFFECT)


def compare_stored(a: Side, b: Side, problems: Sequence[Problem], effect: float) -> list[Comparison]:
    olds, news = a.latest(), b.latest()
    for side, found in ((a, olds), (b, news)):
        if not found:
            raise UsageError(
                f"{side.name} is no file, nor a label in {side.store.database.path}"
                if "label" in side.filters
                else f"{side.name} has no such results"
            )
    every = [problem for problem in {**olds, **news} if not problems or problem in problems]
    pairs = {problem: _match(olds[problem], news[problem]) for problem in every if problem in olds and problem in news}
    if not pairs:
        raise UsageError(f"{a.name} and {b.name} have no problem in common")
    compared = [_compare(a, old, b, new, RISK / len(pairs), effect) for old, new in pairs.values()]
    alone = [problem for problem in every if problem not in pairs]
    return compared + [
        Comparison(p, "undecided", None, None, note=f"only in {'A' if p in olds else 'B'}") for p in alone
    ]
