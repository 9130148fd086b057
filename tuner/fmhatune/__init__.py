"""Finds the fastest correct fused attention kernel for a shape and a GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmhatune.api import results, tune
    from fmhatune.runtime.functional import emulate

__version__ = "0.1.0"
__all__ = ["emulate", "results", "tune"]

# Imported on first use, so that the command line starts without torch and a call of a kernel loads no database.
_HOMES = {"emulate": "fmhatune.runtime.functional", "results": "fmhatune.api", "tune": "fmhatune.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fmhatune' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
