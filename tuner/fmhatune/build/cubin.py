"""Registers and spills, read from the binary that will run. A separate ptxas gives other numbers."""

import struct
from collections.abc import Iterator

_SIZED = 4  # Records of other formats are four bytes long.
_REGISTERS, _FRAME_BYTES = 0x2F, 0x11


def _section(elf: bytes, name: bytes) -> bytes:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * entry_size) for index in range(count)]
    names = headers[names_index][1]
    return next(elf[start : start + size] for at, start, size in headers if elf.startswith(name + b"\0", names + at))


def _records(info: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        size = size if form == _SIZED else 0
        yield attribute, info[at + 4 : at + 4 + size]
        at += 4 + size


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """The registers of a thread at launch, and the bytes of its stack frame, which holds nothing but spills."""
    records = list(_records(_section(cubin, b".nv.info")))

    def largest(wanted: int) -> int:
        return max(int.from_bytes(data[4:8], "little") for attribute, data in records if attribute == wanted)

    return largest(_REGISTERS), largest(_FRAME_BYTES)
