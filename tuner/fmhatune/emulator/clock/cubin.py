"""A kernel's machine code: taken from an object file or assembled from PTX, and disassembled by NVIDIA's tools."""

import hashlib
import os
import re
import shutil
import struct
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from fmhatune.errors import UsageError
from fmhatune.host.paths import cache_dir, replacing

_CUBIN_START = re.compile(rb"\x7fELF\x02.{13}\xbe\x00", re.DOTALL)  # A 64-bit ELF file for machine 190, which is CUDA.
_SIZED_ATTRIBUTE, _REGISTERS, _FRAME_BYTES = 4, 0x2F, 0x11
RESERVED_SHARED_BYTES = 1024  # Of each CTA, before its own.
_PACKAGES = {"nvdisasm": "nvidia-cuda-nvdisasm", "ptxas": "nvidia-cuda-nvcc"}
_IN_TRITON = {"nvdisasm": "nvdisasm", "ptxas": "ptxas-blackwell"}


def _tool(name: str) -> str:
    """From NVIDIA's own wheel, or else the copy that Triton ships."""
    packages = Path(sysconfig.get_path("platlib"))
    places = (packages / "nvidia/cu13/bin" / name, packages / "triton/backends/nvidia/bin" / _IN_TRITON[name], name)
    found = next(filter(None, (shutil.which(os.fspath(place)) for place in places)), None)
    if found is None:
        raise UsageError(f"the timing model needs {name}: pip install {_PACKAGES[name]}")
    return found


def _run(name: str, *arguments: str | Path) -> str:
    done = subprocess.run([_tool(name), *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[0]
        raise UsageError(f"{name} refuses the kernel: {reason.rpartition('/')[2]}")
    return done.stdout


def target_of(ptx: str) -> str:
    """Such as sm_100a."""
    found = re.search(r"^\s*\.target\s+(sm_\w+)", ptx, re.MULTILINE)
    if found is None:
        raise UsageError("the PTX names no .target")
    return found[1]


def entry_of(ptx: str) -> str:
    """The name of the PTX's one kernel."""
    return str(re.findall(r"\.entry\s+([\w$]+)", ptx)[0])


def embedded_cubins(code: bytes) -> list[bytes]:
    """The cubins in an object file or a library."""
    cubins = []
    for found in _CUBIN_START.finditer(code):
        segments, sections = struct.unpack_from("<QQ", code, found.start() + 0x20)
        segment_size, segment_count, section_size, section_count = struct.unpack_from("<4H", code, found.start() + 0x36)
        size = max(segments + segment_size * segment_count, sections + section_size * section_count)
        cubins.append(code[found.start() : found.start() + size])
    return cubins


class _Section(NamedTuple):
    offset: int
    size: int
    symbol: int  # For a kernel's code, the number of its symbol.


def _sections(cubin: bytes) -> dict[str, _Section]:
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_size, count, names_index = struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ4xI", cubin, table + index * entry_size) for index in range(count)]
    names = cubin[headers[names_index][1] :]
    return {
        names[name : names.index(0, name)].decode(): _Section(offset, size, info & 0xFFFFFF)
        for name, offset, size, info in headers
    }


def cubin_in(code: bytes, ptx: str) -> bytes | None:
    """The cubin of an object file that has the PTX's kernel, if any has."""
    return next((cubin for cubin in embedded_cubins(code) if f".text.{entry_of(ptx)}" in _sections(cubin)), None)


def resources(cubin: bytes, kernel: str) -> tuple[int, int, int]:
    """A thread's registers at launch and the bytes of its stack, and the CTA's bytes of static shared memory."""
    sections = _sections(cubin)
    info, symbol = sections[".nv.info"], sections[f".text.{kernel}"].symbol

    def attribute(number: int) -> int:
        header = struct.pack("<BBHI", _SIZED_ATTRIBUTE, number, 8, symbol)
        start = cubin.index(header, info.offset, info.offset + info.size) + len(header)
        return int.from_bytes(cubin[start : start + 4], "little")

    shared = sections.get(f".nv.shared.{kernel}")
    return attribute(_REGISTERS), attribute(_FRAME_BYTES), max(shared.size - RESERVED_SHARED_BYTES, 0) if shared else 0


def assemble(ptx: str, source_lines: bool = False) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        source, cubin = Path(scratch, "kernel.ptx"), Path(scratch, "kernel.cubin")
        source.write_text(ptx)
        _run("ptxas", f"--gpu-name={target_of(ptx)}", *["--generate-line-info"] * source_lines, source, "-o", cubin)
        return cubin.read_bytes()


def disassemble(cubin: bytes, *options: str) -> str:
    """nvdisasm's listing of the code. It takes most of a second, so the cache keeps it."""
    digest = hashlib.sha256(" ".join(options).encode() + cubin).hexdigest()
    listing = cache_dir() / "sass" / f"{digest[:32]}.sass"
    if not listing.exists():
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            text = _run("nvdisasm", "--print-code", *options, file.name)
        listing.parent.mkdir(parents=True, exist_ok=True)
        with replacing(listing) as scratch:
            scratch.write_text(re.sub(r" {8,}", "        ", text))
    return listing.read_text()
