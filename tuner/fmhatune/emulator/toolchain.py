"""Compiles the emulator's C and C++ on first use, into the cache."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from fmhatune.errors import UsageError
from fmhatune.host.paths import cache_dir, replacing


def cxx_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not command or not shutil.which(command[0]):
        raise UsageError("the emulator needs a C++20 compiler: install g++, or name one in CXX")
    return command


def processor() -> bytes:
    """What code compiled for this very processor depends on. A cache may be shared between machines."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = [f"flags of {platform.node()}"]
    return (
        f"{platform.machine()} {next((line for line in lines if line.startswith(('flags', 'Features'))), '')}".encode()
    )


def compile_into(output: Path, command: Sequence[str], source: str = "") -> None:
    done = subprocess.run([*command, "-o", str(output)], input=source, capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "error" in line or "undefined" in line), lines[0])
        raise UsageError(f"{command[0]} failed for the emulator: {reason}")


def cached(name: str, inputs: Iterable[bytes], command: Sequence[str], source: str = "") -> Path:
    """The output of a compiler, made once for these inputs however many processes ask at the same time."""
    digest = hashlib.sha256()
    for part in inputs:
        digest.update(hashlib.sha256(part).digest())
    path = cache_dir() / "emulator" / f"{digest.hexdigest()[:20]}-{name}"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_suffix(".lock").open("w")
    except OSError as error:
        raise UsageError(f"cannot write in {path.parent}: {error.strerror}") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with replacing(path) as scratch:
                compile_into(scratch, command, source)
    return path


def native_library(name: str, sources: Path, flags: Sequence[str], *other_inputs: bytes) -> ctypes.CDLL:
    """A folder of C++, compiled as one unit, which is several times faster than file by file."""
    files = sorted(path for path in sources.iterdir() if path.suffix in (".h", ".cpp"))
    unit = "".join(f'#include "{path.name}"\n' for path in files if path.suffix == ".cpp")
    inputs = [*other_inputs, " ".join(flags).encode(), *(path.read_bytes() for path in files)]
    command = [*cxx_compiler(), *flags, "-I", str(sources), "-x", "c++", "-"]
    return ctypes.CDLL(str(cached(name, inputs, command, unit)))
