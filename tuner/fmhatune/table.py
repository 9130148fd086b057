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


class _Choices(NamedTuple):
    default: Choice
    shapes: list[tuple[Problem, Choice]]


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
        """The config of the nearest tuned shape, or the default if that is far. None for another kind of kernel."""
        if (kind := self.kinds.get(problem.spec)) is None:
            return None
        nearest, choice = min(kind.shapes, key=lambda shape: distance(problem, shape[0]))
        return choice if distance(problem, nearest) <= FAR else kind.default

    def choices(self) -> Iterable[Choice]:
        return (each for kind in self.kinds.values() for each in (kind.default, *(c for _, c in kind.shapes)))


def _choice(path: Path, entry: dict[str, Any]) -> Choice:
    if (kernel := entry["kernel"]) is None:
        return Choice(dict(entry["config"]), None, None)
    file = PurePosixPath(kernel["file"])
    if file.is_absolute() or ".." in file.parts:
        raise ValueError(f"the kernel {str(file)!r} does not lie beside it")
    return Choice(dict(entry["config"]), path.absolute().parent / file, str(kernel["sha256"]))


def _choices(path: Path, table: dict[str, Any]) -> _Choices:
    configs = dict(enumerate(_choice(path, entry) for entry in table["configs"]))
    if not (shapes := [(Problem(**shape["problem"]), configs[shape["config"]]) for shape in table["shapes"]]):
        raise ValueError("a table has no shape")
    return _Choices(configs[table["default"]], shapes)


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
