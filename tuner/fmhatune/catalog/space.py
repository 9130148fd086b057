"""The legal configs of a generator for one problem. Knobs are only names with values here."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import getitem
from typing import TypeVar

from fmhatune.errors import UsageError
from fmhatune_kernels.family import GENERATOR, Config, Family, Illegal, Value, generator_of
from fmhatune_kernels.problem import Spec

Point = tuple[Value, ...]
Knobs = Mapping[str, tuple[Value, ...]]
Narrowing = Mapping[str, Sequence[object]]
T = TypeVar("T")
_REFINED_SHAPES = 500
_TRUST = 40  # An estimate 2.5% worse makes a config less likely to be drawn by a factor of e.


def spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_ordered(values: Iterable[Value]) -> bool:
    return all(type(value) is int for value in values)


def knob_distance(one: Value, other: Value | None) -> float:
    """How far apart two values of a knob are: 1 if they differ, and for numbers more the further apart they are."""
    if one == other:
        return 0
    if type(one) is int and type(other) is int and min(one, other) > 0:
        return 0.5 + max(one, other) / min(one, other) / 2
    return 1


def narrow(knobs: Knobs, narrowing: Narrowing, on_request: Knobs | None = None) -> dict[str, tuple[Value, ...]]:
    """The knobs with only the values that `narrowing` asks for. Those may be given as themselves or as typed.

    `on_request` has further values, which a knob takes only if it is asked for them.
    """
    narrowed = dict(knobs)
    for name, asked in narrowing.items():
        if name not in knobs:
            raise UsageError(f"unknown knob {name!r}: the knobs are {', '.join(knobs)}")
        values = knobs[name] + (on_request or {}).get(name, ())
        offered = [spell(value) for value in values]
        words = [spell(value).strip().lower() for value in asked]
        for word in words or [""]:
            if word not in offered:
                raise UsageError(f"{name} has no value {word!r}: use {', '.join(offered)}")
        narrowed[name] = tuple(value for value in values if spell(value) in words)
    return narrowed


def pin(config: Mapping[str, object]) -> dict[str, Sequence[object]]:
    return {name: [value] for name, value in config.items()}


def knobs_of(family: Family) -> dict[str, tuple[Value, ...]]:
    return {knob.name: knob.values for knob in family.knobs}


def _narrowed(family: Family, narrowing: Narrowing) -> dict[str, tuple[Value, ...]]:
    return narrow(knobs_of(family), narrowing, {knob.name: knob.retired for knob in family.knobs})


def with_implied(family: Family, config: Mapping[str, T]) -> Mapping[str, T | Value]:
    """A whole config from before some knobs existed, with the values that it implies. Any other stays as it is."""
    implied = {knob.name: knob.implied for knob in family.knobs if knob.implied is not None}
    whole = {**config, **{name: value for name, value in implied.items() if name not in config}}
    return whole if len(whole) == len(family.knobs) and not implied.keys() & config.keys() else config


def generators_for(families: Sequence[Family], spec: Spec) -> list[str]:
    """The names of the families that serve the spec. If none does, the first's, which will say what it lacks."""
    return [family.name for family in families if not family.lacks(spec)] or [families[0].name]


def of_each_generator(
    generators: Sequence[str], narrowing: Narrowing, make: Callable[[str, Narrowing], T]
) -> Iterator[T]:
    """What `make` gives for each generator that the narrowing allows, with the rest of the narrowing.

    One that refuses it, say for a knob that it lacks, is left out. If all refuse, the first one's error is raised.
    """
    chosen = narrow({GENERATOR: tuple(generators)}, {GENERATOR: narrowing.get(GENERATOR, generators)})[GENERATOR]
    rest, errors = {name: values for name, values in narrowing.items() if name != GENERATOR}, []
    for generator in chosen:
        try:
            yield make(str(generator), rest)
        except UsageError as error:
            errors.append(error)
    if len(errors) == len(chosen):
        raise errors[0]


def _require_support(family: Family, spec: Spec) -> None:
    if lacking := family.lacks(spec):
        advice = "list what it takes in its `features`, or set extras=True for window, softcap and varlen"
        raise UsageError(f"the generator does not take {' or '.join(lacking)}: {advice}")


@dataclass(frozen=True)
class Space:
    """The legal configs of one family for one spec.

    `points` are configs as values in the order of `knobs`. `centre` is the family's default, which a narrowing may
    leave out.

    Crossing every knob with every other would give millions of points. So fine knobs are crossed with one another only
    in the default's shape. The shapes near it have one of them changed at a time, and the others none.
    """

    knobs: dict[str, tuple[Value, ...]]
    points: list[Point]
    centre: Config
    rejected: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, family: Family, spec: Spec, narrowing: Narrowing | None = None) -> "Space":
        _require_support(family, spec)
        space = cls(_narrowed(family, narrowing or {}), [], family.default(spec))

        def legal(choices: Knobs, known: Container[Point] = ()) -> Iterator[Point]:
            for point in itertools.product(*choices.values()):
                try:
                    if point not in known:
                        family.plan(spec, space.config(point))
                        yield point
                except Illegal as illegal:
                    space.rejected[illegal.reason] += 1

        fine = {knob.name: space.knobs[knob.name] for knob in family.knobs if knob.fine}
        usual = {name: (min(fine[name], key=lambda v: knob_distance(v, space.centre[name])),) for name in fine}
        # A narrowing may have left a fine knob a usual value that no shape allows, and others that some do.
        asked = [{name: (value,)} for name in fine if name in (narrowing or {}) for value in fine[name]]
        tries = (usual | change for change in [{}, *asked] if not change or usual | change != usual)
        shapes = next(filter(None, (list(legal(space.knobs | values)) for values in tries)), [])
        found = dict.fromkeys(shapes)
        if fine and shapes:
            near = sorted(shapes, key=space._distance_from(space.centre))[:_REFINED_SHAPES]
            changes = [(shape, {name: values}) for shape in near for name, values in fine.items()]
            for shape, changed in [*changes, (near[0], fine)]:
                fixed = {name: (value,) for name, value in space.config(shape).items()}
                found |= dict.fromkeys(legal(fixed | changed, found))
        space.points.extend(found)
        return space

    @property
    def generator(self) -> str:
        return generator_of(self.centre)

    def __len__(self) -> int:
        return len(self.points)

    def __contains__(self, config: Config) -> bool:
        return self.point(config) in self._members

    @cached_property
    def _members(self) -> set[Point]:
        return set(self.points)

    def config(self, point: Point) -> dict[str, Value]:
        return dict(zip(self.knobs, point, strict=True))

    def point(self, config: Config) -> Point:
        return tuple(config.get(name, "") for name in self.knobs)

    @cached_property
    def default(self) -> Config:
        return self.config(min(self.points, key=self._distance_from(self.centre)))

    def _distance_from(self, config: Config) -> Callable[[Point], float]:
        costs = [{v: knob_distance(v, config.get(name)) for v in values} for name, values in self.knobs.items()]
        return lambda point: sum(map(getitem, costs, point))

    def sample(self, count: int, seed: int) -> list[Config]:
        return [self.config(point) for point in random.Random(seed).sample(self.points, min(count, len(self)))]

    def neighbours(self, config: Config) -> list[Config]:
        """For each value of each knob, the config with it that is most like `config`.

        The knobs take turns, each with its closest value first, so any start of the list tries many knobs.
        """
        closest: list[dict[Value, Point]] = [{} for _ in self.knobs]
        for point in sorted(self.points, key=self._distance_from(config)):
            for found, value in zip(closest, point, strict=True):
                found.setdefault(value, point)
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*(found.values() for found in closest)))
        return [self.config(point) for point in dict.fromkeys(interleaved) if point is not None]

    def spread(
        self, seed: int, favourites: Iterable[Config] = (), prior: Callable[[Config], float] = lambda _: 0.0
    ) -> Iterator[Config]:
        """Every config once, for a bundle, which must be chosen before anything is timed.

        After the default and the favourites, the default's neighbours alternate with configs drawn at random, those
        that are near it or have a low `prior` being likelier.
        """
        first = dict.fromkeys(map(self.point, [self.default, *(config for config in favourites if config in self)]))
        yield from map(self.config, first)
        chance, distance = random.Random(seed), self._distance_from(self.default)

        def lot(point: Point) -> float:
            return math.log(chance.expovariate(1)) + distance(point) + _TRUST * prior(self.config(point))

        lists = (map(self.point, self.neighbours(self.default)), sorted(self.points, key=lot))
        interleaved = dict.fromkeys(itertools.chain.from_iterable(itertools.zip_longest(*lists)))
        yield from (self.config(point) for point in interleaved if point is not None and point not in first)


def _complete(family: Family, spec: Spec, narrowing: Narrowing) -> Config:
    _require_support(family, spec)
    default = family.default(spec)
    narrowing = pin(with_implied(family, {name: values[0] for name, values in narrowing.items()}))
    knobs = _narrowed(family, narrowing)
    config = {name: values[0] if name in narrowing else default[name] for name, values in knobs.items()}
    try:
        family.plan(spec, config)
    except Illegal as illegal:
        if not (space := Space.of(family, spec, narrowing)):
            raise UsageError(f"the config is illegal on {family.arch} at hd {spec.hd}: {illegal}") from None
        return space.default
    return config


def complete(families: Sequence[Family], spec: Spec, given: Mapping[str, object]) -> Config:
    """The legal config with the given knobs that is most like the default, of the first family that has one."""
    by_name = {family.name: family for family in families}
    generators = generators_for(families, spec)
    return next(of_each_generator(generators, pin(given), lambda name, rest: _complete(by_name[name], spec, rest)))


def is_legal(families: Sequence[Family], spec: Spec, config: Config) -> bool:
    """Whether one of the families generates exactly this config for the spec."""
    family = next((family for family in families if family.name == generator_of(config)), None)
    if family is None or family.lacks(spec):
        return False
    knobs, config = {knob.name: knob.values + knob.retired for knob in family.knobs}, with_implied(family, config)
    if config.keys() != knobs.keys() or any(config[name] not in knobs[name] for name in knobs):
        return False
    try:
        family.plan(spec, config)
    except Illegal:
        return False
    return True
