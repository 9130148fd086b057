"""The kernel generators, by architecture."""

import importlib

from fmhatune.errors import UsageError
from fmhatune_kernels.family import Family

ARCHS = ("sm90", "sm100")
ARCH_WITHOUT_GPU = "sm100"


def family_of(arch: str) -> Family:
    if arch not in ARCHS:
        raise UsageError(f"arch {arch!r} is not supported: use auto, {' or '.join(ARCHS)}")
    family: Family = importlib.import_module(f"fmhatune_kernels.{arch}").FAMILY
    return family
