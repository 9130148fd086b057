"""A config's twins, which differ from it in one knob. A pair of twins shows what that knob alone is worth."""

from collections.abc import Container

from fmhatune.catalog.space import Point, Space, knob_distance
from fmhatune_kernels.family import Config

P_PATH = "p_path"
_FEWEST_TRIALS = 3  # The first two go to the default, and to the winner of the nearest shape.
_TRIALS_A_TWIN = 12


def trials_for_twins(goal: int) -> int:
    """How many of a search's trials are kept for twins. The pair for the P path may take two."""
    return max(goal // _TRIALS_A_TWIN, 2) if goal >= _FEWEST_TRIALS else 0


def _twins(space: Space, config: Config, knob: str) -> list[Config]:
    """The config with each other legal value of the knob, the closest value first."""
    values = sorted(space.knobs[knob], key=lambda value: knob_distance(value, config[knob]))
    return [twin for value in values if value != config[knob] and (twin := {**config, knob: value}) in space]


def _p_path_pair(space: Space, leader: Config) -> list[Config]:
    """The leader and its twin in the P path. If that twin is illegal, the pair that is most like them."""
    if len(space.knobs.get(P_PATH, ())) < 2:
        return []

    def distance(point: Point) -> float:
        return sum(knob_distance(value, leader[name]) for name, value in zip(space.knobs, point, strict=True))

    if twins := _twins(space, leader, P_PATH):
        return [leader, twins[0]]
    for config in map(space.config, sorted(space.points, key=distance)):
        if twins := _twins(space, config, P_PATH):
            return [config, twins[0]]
    return []


def next_twins(space: Space, leader: Config, tried: Container[Point], room: int) -> list[Config]:
    """Up to `room` configs to try next. Empty when the leader has a twin in every knob.

    The P path comes last, since any other twin may take the lead, and its pair should be the winner's.
    """
    pair = [config for config in _p_path_pair(space, leader) if space.point(config) not in tried]
    by_knob = (_twins(space, leader, knob) for knob in space.knobs if knob != P_PATH)
    lacking = [twins[0] for twins in by_knob if twins and not any(space.point(twin) in tried for twin in twins)]
    others = [config for config in lacking if config not in pair]
    return others[: max(room - max(len(pair), 1), 0)] or (pair or others)[:room]
