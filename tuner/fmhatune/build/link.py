"""Turns the DSL's object file into a shared library that needs no DSL."""

import os
import shlex
import shutil
import subprocess
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from fmhatune.errors import UsageError

_RUNTIME = "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"


def c_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if not command or not shutil.which(command[0]):
        raise UsageError("no C compiler found: install gcc or clang, or name one in CC")
    return command


def runtime_archive() -> Path:
    """The few functions through which generated host code reaches the CUDA runtime."""
    try:
        archive = Path(str(distribution("nvidia-cutlass-dsl").locate_file(_RUNTIME)))
        if archive.is_file():
            return archive
    except PackageNotFoundError:
        pass
    raise UsageError("the CuTe DSL for CUDA 13 is not installed: install 'nvidia-cutlass-dsl[cu13]', or pass --bundle")


def link(source: Path, library: Path) -> None:
    command = [*c_compiler(), "-shared", "-s", "-o", str(library), str(source), str(runtime_archive())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"linking failed: {done.stderr.strip()}")
