"""The one speed of each result.

A trial lasts a fraction of a second, in which the card may run several percent faster or slower than it does in the
final race. So what is stored for a trial is a raw reading, and what readers get is placed on the winner's scale.
"""

from collections.abc import Iterable
from dataclasses import replace

from fmhatune.records import Result, Study


def placed(result: Result, best: Result | None) -> Result:
    """The result with its time on the scale of `best`, the best of its study. A reading that differs is kept as raw.

    Only a final race can name a new winner, so a trial is never placed ahead of the best.
    """
    if best is None or best.time_us is None or result.time_us is None or result.finalist:
        return result
    reading = result.raw_time_us or result.time_us
    scored = best.time_us * (result.score_us / best.score_us) if result.score_us and best.score_us else reading
    time_us = max(scored, best.time_us)
    return replace(result, time_us=time_us, raw_time_us=None if time_us == reading else reading)


def all_placed(results: Iterable[Result], rivals: Iterable[Result]) -> list[Result]:
    """Places each result by the best of its study among the `rivals`."""
    bests: dict[Study, Result] = {}
    for rival in sorted(rivals, key=lambda result: result.rank):
        bests.setdefault(rival.study, rival)
    return [placed(result, bests.get(result.study)) for result in results]


def by_speed(result: Result) -> tuple[float, ...]:
    """A key that sorts a study's placed results: the best first, then by speed, and the failures last."""
    return (0, result.time_us, *result.rank) if result.time_us else result.rank
