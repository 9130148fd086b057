"""Finds the fastest correct fused attention kernel for a shape and a GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmhatune.api import results, tune
    from fmhatune.catalog.launcher import Launcher
    from fmhatune.runtime.ahead import precompile
    from fmhatune.runtime.backend import emulating
    from fmhatune.runtime.drop_in.common import use_table
    from fmhatune.runtime.drop_in.registry import register_torch
    from fmhatune.runtime.drop_in.sdpa import scaled_dot_product_attention
    from fmhatune.runtime.emulate import emulate
    from fmhatune.runtime.hugging_face import register_transformers
    from fmhatune.runtime.operator import attention, attention_varlen, attention_with_kvcache, load
    from fmhatune.runtime.recording import recording

__version__ = "0.1.0"
__all__ = [
    "Launcher",
    "attention",
    "attention_varlen",
    "attention_with_kvcache",
    "emulate",
    "emulating",
    "load",
    "precompile",
    "recording",
    "register_torch",
    "register_transformers",
    "results",
    "scaled_dot_product_attention",
    "tune",
    "use_table",
]

# Imported on first use, so that the command line starts without torch and a call of a kernel loads no database.
_HOMES = {
    **dict.fromkeys(("attention", "attention_varlen", "attention_with_kvcache", "load"), "fmhatune.runtime.operator"),
    **dict.fromkeys(("results", "tune"), "fmhatune.api"),
    "Launcher": "fmhatune.catalog.launcher",
    "emulate": "fmhatune.runtime.emulate",
    "emulating": "fmhatune.runtime.backend",
    "precompile": "fmhatune.runtime.ahead",
    "recording": "fmhatune.runtime.recording",
    "register_torch": "fmhatune.runtime.drop_in.registry",
    "register_transformers": "fmhatune.runtime.hugging_face",
    "scaled_dot_product_attention": "fmhatune.runtime.drop_in.sdpa",
    "use_table": "fmhatune.runtime.drop_in.common",
}


def __getattr__(name: str) -> Any:
    if name == "flash_attn":
        return importlib.import_module("fmhatune.flash_attn")
    if name not in _HOMES:
        raise AttributeError(f"module 'fmhatune' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value
