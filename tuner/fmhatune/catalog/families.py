"""The kernel families: those built in for each architecture, and those in a user's file."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fmhatune.catalog.launcher import Launcher, LauncherFamily
from fmhatune.errors import UsageError
from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import FIRST_GENERATOR, GENERATOR, Config, Family, Value, generator_of

# The SMs of each architecture's usual cards, the commonest first: H100 and H200; B200 and GB200; B300 and GB300.
SM_COUNTS = {"sm90": (132,), "sm100": (148, 152), "sm103": (148, 152)}
ARCHS = tuple(SM_COUNTS)
ARCH_WITHOUT_GPU = "sm100"


def families_of(arch: str, file: Path | None = None) -> tuple[Family, ...]:
    """An architecture's built-in families, or with `file` the user's in their place. They compete on a problem."""
    if file:
        return (launcher_family(arch, file),) if is_launcher(file) else families_in(file)
    if arch not in ARCHS:
        raise UsageError(f"arch {arch!r} is not supported: use auto, {', '.join(ARCHS[:-1])} or {ARCHS[-1]}")
    families: tuple[Family, ...] = importlib.import_module(f"fmhatune_kernels.{arch}").FAMILIES
    return families


def built_in_families(arch: str) -> tuple[Family, ...]:
    """As `families_of`, for an architecture that a file names. One that this release does not know has none."""
    return families_of(arch) if arch in ARCHS else ()


def family_of(arch: str, generator: str = FIRST_GENERATOR, file: Path | None = None) -> Family:
    families = {family.name: family for family in families_of(arch, file)}
    if generator not in families:
        raise UsageError(f"{GENERATOR} has no value {generator!r}: use {', '.join(families)}")
    return families[generator]


def current_family(arch: str, source_hash: str) -> Family | None:
    """The built-in family that generates the code with that source hash, if one still does."""
    families = built_in_families(arch)
    return next((family for family in families if family.source_hash == source_hash), None)


def built_in_family(arch: str, generator: str) -> Family | None:
    families = built_in_families(arch)
    return next((family for family in families if family.name == generator), None)


def caveats_of(arch: str, config: Config) -> list[str]:
    """What the user of a built-in family's config should know."""
    family = built_in_family(arch, generator_of(config))
    return family.caveats(config) if family else []


def in_knob_order(arch: str, config: Config) -> dict[str, Value]:
    """A built-in family's config, with its knobs in the order in which the family declares them."""
    family = built_in_family(arch, generator_of(config))
    declared = [knob.name for knob in family.knobs if knob.name in config] if family else []
    return {name: config[name] for name in (*declared, *config)}


def on_card(family: Family, sm_count: int | None) -> Family:
    """The family, with a cost in which the chip has so many SMs. Its own has those of the usual card."""
    usual_cost = family.anatomy or family.cost
    if usual_cost is None or sm_count is None:
        return family

    def cost(plan: Any) -> KernelCost:
        return usual_cost(plan).on(sm_count)

    return replace(family, anatomy=None, cost=cost)


@cache
def module_of(path: Path) -> ModuleType:
    """Runs a user's file. Its folder goes on the search path, as a script's does, so that it may import others."""
    spec = importlib.util.spec_from_file_location(f"fmhatune_family_{path.stem}", path)
    if not (spec and spec.loader and path.is_file()):
        raise UsageError(f"--family takes a Python file, and {path} is none")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    return module


def _check(path: Path, families: Sequence[Family]) -> None:
    for family in families:
        if family.arch not in ARCHS or family.arch != families[0].arch:
            raise UsageError(f"{path} is for arch {family.arch!r}: use {' or '.join(ARCHS)}, and only one of them")
        if not family.knobs or not all(knob.values for knob in family.knobs):
            raise UsageError(f"{path} needs at least one knob, and each knob a value")
    names = [family.name for family in families]
    if names[0] != FIRST_GENERATOR or len(set(names)) < len(names):
        raise UsageError(f"in {path}, each family but the first needs a knob {GENERATOR!r} with a name of its own")


def _for_each_arch(path: Path, launchers: Sequence[Launcher]) -> list[LauncherFamily]:
    families = [each.family(arch) for each in launchers for arch in ([each.arch] if each.arch else ARCHS)]
    archs = [family.arch for family in families]
    if len(set(archs) & set(ARCHS)) < len(archs):
        raise UsageError(f"in {path}, each Launcher needs an arch of its own among {', '.join(ARCHS)}")
    return families


@cache
def _families_in(path: Path) -> tuple[Family, ...]:
    module = module_of(path)
    loaded: Any = getattr(module, "FAMILIES", None) or (getattr(module, "FAMILY", None),)
    several = isinstance(loaded, tuple | list)
    if several and all(isinstance(each, Launcher) for each in loaded):
        loaded = _for_each_arch(path, loaded)
    elif several and all(isinstance(each, Family) for each in loaded):
        _check(path, loaded)
    else:
        kinds = "a fmhatune_kernels.family.Family or a fmhatune.Launcher"
        raise UsageError(f"{path} must set FAMILY to {kinds}, or FAMILIES to several of one kind")
    return tuple(replace(family, sources=tuple(dict.fromkeys((*family.sources, path)))) for family in loaded)


def families_in(path: Path) -> tuple[Family, ...]:
    """A user's own generators. The file counts among their sources, whether it says so or not."""
    return _families_in(path.resolve())


def is_launcher(path: Path) -> bool:
    return isinstance(families_in(path)[0], LauncherFamily)


def launcher_family(arch: str, path: Path) -> LauncherFamily:
    families = {family.arch: family for family in families_in(path) if isinstance(family, LauncherFamily)}
    if arch not in families:
        raise UsageError(f"{path} is for arch {' or '.join(families)}, not {arch}")
    return families[arch]
