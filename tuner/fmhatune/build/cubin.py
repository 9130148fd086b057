"""Reads the binary that will run: its registers and spills, and digests of its machine code.

A separate run of ptxas gives other numbers, so they come from the cubin that the DSL made.
"""

import hashlib
import re
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_CUDA_MACHINE = 190  # in an ELF header
_NO_BITS = 8  # the type of a section that has a size and no contents
_SIZED = 4  # the format of an .nv.info record that has data. Those of other formats are four bytes long.
_REGISTERS, _FRAME_BYTES = 0x2F, 0x11
# The SASS; the attributes, such as registers and the parameters' layout; the constant banks; static shared memory.
_CODE_SECTION = re.compile(r"\.text|\.nv\.(info|constant\d+|shared)")
_LAUNCH_FUNCTION = b"__cute_internal_fwd_cutlass_"


class _Section(NamedTuple):
    name: str
    size: int
    data: bytes


def _sections(elf: bytes) -> list[_Section]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<II16xQQ", elf, table + index * entry_size) for index in range(count)]
    _, _, names_start, _ = headers[names_index]
    sections = []
    for name_offset, kind, start, size in headers:
        name_start = names_start + name_offset
        name = elf[name_start : elf.index(0, name_start)].decode()
        sections.append(_Section(name, size, b"" if kind == _NO_BITS else elf[start : start + size]))
    return sections


def _section(elf: bytes, name: str) -> bytes:
    return next(section.data for section in _sections(elf) if section.name == name)


def _records(info: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        size = size if form == _SIZED else 0
        yield attribute, info[at + 4 : at + 4 + size]
        at += 4 + size


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """The registers of a thread at launch, and the bytes of its stack frame, which holds nothing but spills."""
    records = list(_records(_section(cubin, ".nv.info")))

    def largest(wanted: int) -> int:
        return max(int.from_bytes(data[4:8], "little") for attribute, data in records if attribute == wanted)

    return largest(_REGISTERS), largest(_FRAME_BYTES)


def embedded_cubin(host_object: bytes) -> bytes:
    """The cubin that the DSL embeds in an exported object file, with whatever follows it."""
    for match in re.finditer(b"\x7fELF", host_object):
        if struct.unpack_from("<H", host_object, match.start() + 18)[0] == _CUDA_MACHINE:
            return host_object[match.start() :]
    raise ValueError("the object holds no device code")


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def device_code_digest(host_object: bytes) -> str:
    """A digest of all that the GPU runs and of its resources. Symbol names, which follow the source's, are left out."""
    return _digest(
        f"{kind[0]} {section.size} ".encode() + section.data
        for section in _sections(embedded_cubin(host_object))
        if (kind := _CODE_SECTION.match(section.name))
    )


def launch_code_digest(host_object: bytes) -> str:
    """A digest of the host function that builds the tensor maps, the parameters and the grid.

    The DSL compiles it for the CPU that it runs on, so only digests from the same model of CPU can be compared.
    """
    sections, names = _sections(host_object), _section(host_object, ".strtab")
    symbols = struct.iter_unpack("<I2xHQQ", _section(host_object, ".symtab"))
    functions = [
        sections[section].data[start : start + size]
        for name_offset, section, start, size in symbols
        if names.startswith(_LAUNCH_FUNCTION, name_offset)
    ]
    if not functions:
        raise ValueError("the object holds no launch function")
    return _digest(functions)
