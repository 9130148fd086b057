"""Tries each knob value once, and works out which values are to blame for the variants that fail."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fmhatune.build.provider import KernelProvider
from fmhatune.catalog.space import Narrowing, knob_distance, knobs_of, narrow
from fmhatune.records import Result, Variant, config_key
from fmhatune_kernels.family import Config, Value
from fmhatune_kernels.problem import Spec

Setting = tuple[str, Value]  # a knob and one of its values
Knobs = Mapping[str, tuple[Value, ...]]
_MOST_CHANGES = 3  # of other knobs, to make a value legal


def proven_by(results: Iterable[Result]) -> set[Setting]:
    return {setting for result in results if result.status == "ok" for setting in result.config.items()}


def blamed_by(results: Sequence[Result], in_doubt_too: bool) -> set[Setting]:
    """The values that make variants fail. A failure's suspects are those of its values that never passed.

    A sole suspect is to blame. With `in_doubt_too`, so are all the suspects of a failure that no such value explains.
    If nothing passed, no value is to blame.
    """
    proven = proven_by(results)
    suspects = [set(result.config.items()) - proven for result in results if result.status != "ok" and proven]
    certain = set[Setting]().union(*(each for each in suspects if len(each) == 1))
    return certain.union(*(each for each in suspects if in_doubt_too and not each & certain))


def _variations(base: Config, knobs: Knobs, names: Sequence[str]) -> Iterator[Config]:
    """The configs that differ from `base` in exactly the named knobs."""
    others = ([value for value in knobs[name] if value != base[name]] for name in names)
    for values in itertools.product(*others):
        yield {**base, **dict(zip(names, values, strict=True))}


class KnobValues:
    """The knob values of an architecture's first family, and those of them that are still in use.

    It finds configs by changing a few knobs of another, since listing a whole space takes seconds.
    """

    def __init__(self, provider: KernelProvider, arch: str, spec: Spec, narrowing: Narrowing) -> None:
        self._provider, self._arch = provider, arch
        family = provider.family(arch)
        self.knobs = narrow(knobs_of(family) if family else provider.space(arch, spec, {}).knobs, narrowing)
        self._results: list[Result] = []
        self.left_out: set[Setting] = set()
        self.left_out_of: dict[Spec, set[Setting]] = {}  # values that work, but not for that spec

    @property
    def settings(self) -> list[Setting]:
        return [(name, value) for name, values in self.knobs.items() for value in values]

    @property
    def proven(self) -> set[Setting]:
        return proven_by(self._results)

    def allowed(self, spec: Spec) -> dict[str, tuple[Value, ...]]:
        failed = self.left_out | self.left_out_of.get(spec, set())
        return {name: tuple(v for v in values if (name, v) not in failed) for name, values in self.knobs.items()}

    def usable(self, spec: Spec, config: Config) -> bool:
        """Whether the provider has the config, and none of its values is left out."""
        allowed = all(config.get(name) in values for name, values in self.allowed(spec).items())
        return allowed and self._provider.offers(Variant(self._arch, spec, config))

    def _nearest(self, spec: Spec, base: Config, knobs: Knobs) -> Config | None:
        """The config with values from `knobs` that the provider has and that is most like `base`, if one is near."""

        def distance(config: Config) -> float:
            return sum(knob_distance(value, base[name]) for name, value in config.items())

        forced = [name for name in knobs if base[name] not in knobs[name]]
        free = [name for name in knobs if name not in forced]
        for count in range(_MOST_CHANGES + 1):
            changes = itertools.combinations(free, count)
            configs = (config for names in changes for config in _variations(base, knobs, [*forced, *names]))
            if offered := [each for each in configs if self._provider.offers(Variant(self._arch, spec, each))]:
                return min(offered, key=distance)
        return None

    def start(self, spec: Spec) -> Config | None:
        """The default config, or the nearest one that has no value which is left out."""
        return self._nearest(spec, self._provider.complete(self._arch, spec, {}), self.allowed(spec))

    def with_each(self, spec: Spec, base: Config, settings: Iterable[Setting]) -> list[Config]:
        """For each value that is in use and legal, the config with it that is most like `base`. None comes twice."""
        allowed = self.allowed(spec)
        wanted = ({**allowed, name: (value,)} for name, value in settings if value in allowed[name])
        found = (self._nearest(spec, base, knobs) for knobs in wanted)
        return list({config_key(config): config for config in found if config}.values())

    def try_on(self, spec: Spec, try_each: Callable[[list[Config]], list[Result]]) -> None:
        """Tries the spec's first config, and then each value that has not yet passed. Leaves out those that fail.

        If the first config fails, all the values are in doubt for this spec. Those that fail with it are tried again
        beside a config that has passed.
        """
        if (start := self.start(spec)) is None:
            return
        earlier, results = self._results, try_each([start])
        trusted = earlier if results[0].status == "ok" else []
        while True:
            base = next((result.config for result in results if result.status == "ok"), start)
            proven, tried = proven_by([*trusted, *results]), [result.config for result in results]
            unproven = [setting for setting in self.settings if setting not in proven]
            untried = [config for config in self.with_each(spec, base, unproven) if config not in tried]
            if untried:
                results += try_each(untried)
            if proven_by(results):
                self._results = [*earlier, *results]
                self.left_out = blamed_by(self._results, in_doubt_too=not untried)
                self.left_out_of[spec] = blamed_by([*trusted, *results], in_doubt_too=not untried) - self.left_out
            if not untried:
                return
