"""The kernel generators, by architecture."""

import importlib
import importlib.util
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from fmhatune.errors import UsageError
from fmhatune_kernels.family import Family

ARCHS = ("sm90", "sm100")
ARCH_WITHOUT_GPU = "sm100"


def family_of(arch: str) -> Family:
    if arch not in ARCHS:
        raise UsageError(f"arch {arch!r} is not supported: use auto, {' or '.join(ARCHS)}")
    family: Family = importlib.import_module(f"fmhatune_kernels.{arch}").FAMILY
    return family


@cache
def _load(path: Path) -> object:
    """Its folder goes on the search path, as a script's does, so that a kernel may be split over files."""
    spec = importlib.util.spec_from_file_location(f"fmhatune_family_{path.stem}", path)
    if not (spec and spec.loader and path.is_file()):
        raise UsageError(f"--family takes a Python file, and {path} is none")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    return getattr(module, "FAMILY", None)


@cache
def family_in(path: Path) -> Family:
    """A user's own generator: the file's `FAMILY`. The file counts among its sources whether it says so or not."""
    if not isinstance(family := _load(path := path.resolve()), Family):
        raise UsageError(f"{path} must set FAMILY to a fmhatune_kernels.family.Family")
    if family.arch not in ARCHS:
        raise UsageError(f"{path} is for arch {family.arch!r}: use {' or '.join(ARCHS)}")
    if not family.knobs or not all(knob.values for knob in family.knobs):
        raise UsageError(f"{path} needs at least one knob, and each knob a value")
    return replace(family, sources=tuple(dict.fromkeys((*family.sources, path))))
