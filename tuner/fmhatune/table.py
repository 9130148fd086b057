"""An exported table as its users read it, and its rule for the shapes that were not tuned."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fmhatune.errors import UsageError
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem, Spec

FORMAT, VERSION = "fmhatune-configs", 1
FAR = 3.0  # doublings, beyond which a tuned shape says nothing of another


class Choice(NamedTuple):
    config: Config
    library: Path | None
    sha256: str | None


class _Shape(NamedTuple):
    problem: Problem
    choice: Choice
    speeds: list[float]  # of each config, over this shape's best; 0 where it was not tried


class _Choices(NamedTuple):
    configs: list[Choice]
    default: Choice
    shapes: list[_Shape]


def _measures(problem: Problem) -> tuple[float, ...]:
    keys = min(problem.seq_k, sum(problem.reach) + 1)
    return math.log2(problem.seq) / 2, math.log2(keys) / 2, math.log2(problem.batch * problem.heads) / 4


def distance(one: Problem, other: Problem) -> float:
    """In doublings of the length. The number of heads in a batch counts a quarter as much."""
    return sum(abs(a - b) for a, b in zip(_measures(one), _measures(other), strict=True))


@dataclass(frozen=True)
class Table:
    path: Path
    arch: str
    gpu: str | None
    family: str | None
    source_hash: str
    dsl_version: str
    cpu: str | None  # for which its kernels were built, if it has them
    kinds: dict[Spec, _Choices]

    def choose(self, problem: Problem) -> Choice | None:
        """None for another kind of kernel.

        A shape's winner may owe its lead to how its tiles divide that very length, so between two tuned shapes the
        choice is the config that does well on both.
        """
        if (kind := self.kinds.get(problem.spec)) is None:
            return None
        near = sorted(kind.shapes, key=lambda shape: distance(problem, shape.problem))
        if not (near := [shape for shape in near if distance(problem, shape.problem) <= FAR]):
            return kind.default
        for other in near[1:]:
            if distance(problem, other.problem) < distance(near[0].problem, other.problem):  # It is on the far side.
                worse = list(map(min, near[0].speeds, other.speeds))
                if max(worse):
                    return kind.configs[worse.index(max(worse))]
        return near[0].choice

    def choices(self) -> Iterable[Choice]:
        return (choice for kind in self.kinds.values() for choice in kind.configs)


def _choice(path: Path, entry: dict[str, Any]) -> Choice:
    if (kernel := entry["kernel"]) is None:
        return Choice(dict(entry["config"]), None, None)
    file = PurePosixPath(kernel["file"])
    if file.is_absolute() or ".." in file.parts:
        raise ValueError(f"the kernel {str(file)!r} does not lie beside it")
    return Choice(dict(entry["config"]), path.absolute().parent / file, str(kernel["sha256"]))


def _choices(path: Path, table: dict[str, Any]) -> _Choices:
    configs = dict(enumerate(_choice(path, entry) for entry in table["configs"]))
    shapes = [
        _Shape(Problem(**shape["problem"]), configs[shape["config"]], [float(each or 0) for each in shape["of_best"]])
        for shape in table["shapes"]
    ]
    if not shapes or any(len(shape.speeds) != len(configs) for shape in shapes):
        raise ValueError("a table needs shapes, each with a speed for every config")
    return _Choices(list(configs.values()), configs[table["default"]], shapes)


def read_table(path: Path) -> Table:
    try:
        export = json.loads(path.read_bytes())
        if not isinstance(export, dict) or export.get("format") != FORMAT:
            raise UsageError(f"{path} is not an export: make one with `tune export`")
        if export["version"] > VERSION:
            raise UsageError(f"{path} is an export of version {export['version']}, from a newer fmhatune: upgrade")
        about = (export[name] for name in ("arch", "gpu", "family", "source_hash", "dsl_version", "cpu"))
        kinds = {Spec(**table["spec"]): _choices(path, table) for table in export["tables"]}
        return Table(path, *about, kinds)  # type: ignore[call-arg]
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise UsageError(f"the export {path} is damaged: it lacks {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"the export {path} is damaged: {error}") from None
