"""An exported table as its users read it, and its rule for the shapes that were not tuned."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fmhatune.catalog.families import ARCHS, built_in_families, current_family, families_of
from fmhatune.catalog.space import complete, knobs_of
from fmhatune.catalog.untuned import regime, stand_ins
from fmhatune.errors import UsageError
from fmhatune.estimate.forecast import FAR, Tuned, distance, favourite, forecast, kernel_costs
from fmhatune.host.paths import followed
from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import Config, generator_of
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import (
    Signature,
    cache_signature,
    first_signature,
    signature_from_json,
    signature_of,
    takes_cache,
)

FORMAT, VERSION = "fmhatune-configs", 2


class Choice(NamedTuple):
    """One config of a table. The other fields are of its kernel, if the table carries that."""

    config: Config
    library: Path | None = None
    sha256: str | None = None
    signature: Signature = ()


class _Choices(NamedTuple):
    """The tuned shapes of one spec and one regime, and the configs that serve them."""

    configs: list[Choice]
    default: Choice
    shapes: list[Tuned]
    winners: dict[Problem, Choice]
    kernels: tuple[KernelCost, ...] | None

    def choose(self, problem: Problem, sms: int | None) -> Choice:
        if problem in self.winners:
            return self.winners[problem]
        near = sorted(self.shapes, key=lambda shape: distance(problem, shape.problem))
        if not (near := [shape for shape in near if distance(problem, shape.problem) <= FAR]) or not self.configs[1:]:
            return self.default
        if self.kernels:
            return self.configs[favourite(forecast(problem, near, self.kernels, sms), near)]
        safest = _safest(problem, near)
        return self.winners[near[0].problem] if safest is None else self.configs[safest]

    def distance(self, problem: Problem) -> float:
        return min(distance(problem, shape.problem) for shape in self.shapes)


class _SpecTable(NamedTuple):
    configs: list[Choice]
    winners: dict[Problem, Choice]
    by_regime: dict[str, _Choices]


def _safest(problem: Problem, near: list[Tuned]) -> int | None:
    """Between two tuned shapes, the config that does well on both. A winner may owe its lead to that very length."""
    for other in near[1:]:
        if distance(problem, other.problem) < distance(near[0].problem, other.problem):  # It is on the far side.
            worse = list(map(min, near[0].speeds, other.speeds))
            if max(worse):
                return worse.index(max(worse))
    return None


@dataclass(frozen=True)
class Table:
    path: Path
    arch: str
    gpu: str | None
    family: str | None
    source_hash: str
    dsl_version: str
    cpu: str | None  # for which its kernels were built, if it has them
    by_spec: dict[Spec, _SpecTable]

    def _serves(self, choice: Choice, spec: Spec, problem: Problem) -> bool:
        """Whether the kernel of a choice for the spec takes the arguments of a call of the problem."""
        if spec.cache or not problem.cache:
            return True
        if choice.library:
            return takes_cache(choice.signature)
        own = (family for family in built_in_families(self.arch) if family.name == generator_of(choice.config))
        return any(takes_cache(family.arguments(spec)) for family in own)

    def choose(self, problem: Problem, sms: int | None = None, alike_only: bool = False) -> Choice | None:
        """The config for a problem, or None if the table has none that serves it.

        It is chosen among the tuned shapes of the problem's regime. If there are none, and unless `alike_only` is set,
        those of the nearest regime stand in. `sms` is by default the estimate's count.
        """
        tables = [(each, self.by_spec[each.spec]) for each in stand_ins(problem) if each.spec in self.by_spec]
        own_regime = regime(self.arch, self.family, problem)
        alike = [(each, table.by_regime.get(own_regime)) for each, table in tables]
        others = [] if alike_only else [(each, one) for each, table in tables for one in table.by_regime.values()]
        for each, choices in [*alike, *sorted(others, key=lambda pair: pair[1].distance(pair[0]))]:
            for choice in [choices.choose(each, sms), *choices.configs] if choices else []:
                if self._serves(choice, each.spec, problem):
                    return choice
        return None

    def has_tuned(self, problem: Problem) -> bool:
        return problem.spec in self.by_spec and problem in self.by_spec[problem.spec].winners

    def choices(self) -> Iterable[Choice]:
        return (choice for choices in self.by_spec.values() for choice in choices.configs)


def _choice(path: Path, spec: Spec, entry: dict[str, Any]) -> Choice:
    if (kernel := entry["kernel"]) is None:
        return Choice(dict(entry["config"]))
    file = PurePosixPath(kernel["file"])
    if file.is_absolute() or ".." in file.parts:
        raise ValueError(f"the kernel {str(file)!r} does not lie beside it")
    library = path.absolute().parent / file
    if not library.exists():  # An export through a symbolic link puts the kernels beside the file that it names.
        library = followed(path).parent / file
    signature = signature_from_json(kernel.get("signature"), spec)
    fitting = [signature_of(spec)] if spec.backward else [first_signature(spec), cache_signature(spec)]
    if not any(signature[: len(each)] == each for each in fitting):
        raise ValueError(f"the signature of {str(file)!r} does not fit its spec")
    return Choice(dict(entry["config"]), library, str(kernel["sha256"]), signature)


def _fault(arch: str, spec: Spec, config: Config) -> str | None:
    """Why no built-in family can compile the config, if none can."""
    try:
        complete(families_of(arch), spec, config)
    except UsageError as error:
        return str(error)
    return None


def _is_nonsense(arch: str, config: Config) -> bool:
    """Whether a value is one that no version of the family could have had, such as a tile of 0 keys or of "many"."""
    own = (family for family in families_of(arch) if family.name == generator_of(config))
    for name, values in (knob for family in own for knob in knobs_of(family).items()):
        value = config.get(name, values[0])
        if type(value) not in map(type, values):
            return True
        if type(value) is int and value < min(1, *(each for each in values if isinstance(each, int))):
            return True
    return False


def _require_possible(table: "Table") -> None:
    """Refuses a table whose configs will have to be compiled, and cannot be.

    A stale table may have values that the kernels have since lost, so it passes if any of its configs is of use.
    """
    if table.cpu or table.family or table.arch not in ARCHS:
        return
    current = current_family(table.arch, table.source_hash) is not None
    configs = [(spec, choice.config) for spec, choices in table.by_spec.items() for choice in choices.configs]
    faults = [(config, fault) for spec, config in configs if (fault := _fault(table.arch, spec, config))]
    for config, fault in faults:
        if current or len(faults) == len(configs) or _is_nonsense(table.arch, config):
            raise UsageError(f"the export {table.path} has an impossible config: {fault}")


def _spec_table(path: Path, export: dict[str, Any], table: dict[str, Any]) -> _SpecTable:
    spec = Spec(**table["spec"])
    configs = dict(enumerate(_choice(path, spec, entry) for entry in table["configs"]))
    shapes = [
        Tuned(Problem(**shape["problem"]), [float(each or 0) for each in shape["of_best"]]) for shape in table["shapes"]
    ]
    if not shapes or any(len(shape.speeds) != len(configs) or min(shape.speeds, default=0) < 0 for shape in shapes):
        raise ValueError("a table needs shapes, each with a speed for every config")
    winners = {shape.problem: configs[entry["config"]] for shape, entry in zip(shapes, table["shapes"], strict=True)}
    default, by_regime = configs[table["default"]], defaultdict[str, list[Tuned]](list)
    for shape in shapes:
        by_regime[regime(export["arch"], export["family"], shape.problem)].append(shape)

    def choices(alike: list[Tuned]) -> _Choices:
        tried = [index for index in configs if len(by_regime) == 1 or any(shape.speeds[index] for shape in alike)]
        own = [configs[index] for index in tried]
        tuned = [Tuned(shape.problem, [shape.speeds[index] for index in tried]) for shape in alike]
        kernels = kernel_costs(export["arch"], export["source_hash"], spec, [choice.config for choice in own])
        return _Choices(own, default if default in own else own[0], tuned, winners, kernels)

    return _SpecTable(list(configs.values()), winners, {name: choices(alike) for name, alike in by_regime.items()})


def read_table(path: Path, content: bytes | None = None) -> Table:
    """Reads and checks an export. A caller that has read the file passes its `content`."""
    try:
        export = json.loads(path.read_bytes() if content is None else content)
        if not isinstance(export, dict) or export.get("format") != FORMAT:
            raise UsageError(f"{path} is not an export: make one with `tune export`")
        if export["version"] > VERSION:
            raise UsageError(f"{path} is an export of version {export['version']}, from a newer fmhatune: upgrade")
        about = (export[name] for name in ("arch", "gpu", "family", "source_hash", "dsl_version", "cpu"))
        by_spec = {Spec(**table["spec"]): _spec_table(path, export, table) for table in export["tables"]}
        table = Table(path, *about, by_spec)  # type: ignore[call-arg]
        _require_possible(table)
        return table
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise UsageError(f"the export {path} is damaged: it lacks {error}") from None
    except (ValueError, TypeError, ArithmeticError, IndexError, RecursionError) as error:
        raise UsageError(f"the export {path} is damaged: {error}") from None
