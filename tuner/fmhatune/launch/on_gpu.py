"""Loads a compiled kernel for the GPU."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fmhatune.build.artifact import read_artifact
from fmhatune.errors import UsageError
from fmhatune.launch.call import Call, completed, positional


def require_cuda_13() -> None:
    if not str(torch.version.cuda).startswith("13"):
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no GPU"
        raise UsageError(f"torch {torch.__version__} is built for {built}: install a build for CUDA 13 (cu130)")


@cache
def _share_cuda_runtime() -> None:
    """A kernel's library names no CUDA runtime. It uses the one that torch does, once that is global."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    require_cuda_13()
    ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path, mode=ctypes.RTLD_GLOBAL)


@cache
def load_function(library: Path) -> Any:
    # Imported late: after `import tvm_ffi`, CUDA fails in a forked child.
    import tvm_ffi

    _share_cuda_runtime()
    return tvm_ffi.load_module(str(library))["fwd"]


def device_sm_count() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


class GpuKernel:
    """The kernel in an artifact's folder. It launches on torch's current stream."""

    def __init__(self, folder: Path) -> None:
        self.signature = read_artifact(folder).signature
        self.sm_count = device_sm_count()
        self._function = load_function(folder / "kernel.so")

    def __call__(self, call: Call) -> None:
        self._function(*positional(self.signature, completed(self.signature, call, self.sm_count)))
