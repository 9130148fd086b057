"""A launch on disk: kernel.ptx, launch.json, and each buffer's elements in row-major order in a file of its own."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fmhatune.emulator.core import MOST_AXES, validate
from fmhatune.emulator.launch import Buffer, Dim3, Launch, span, untouched_zeros
from fmhatune.errors import UsageError
from fmhatune.host.paths import replacing

_VERSION = 1
_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_MOST_TEXT_BYTES = 64 << 20
_MOST_SPAN_BYTES = 1 << 42
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "bool"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}


def save_launch(launch: Launch, folder: Path) -> None:
    """Writes the launch with its buffers as they are now."""
    entries = []
    for buffer in launch.buffers:
        if not _NAME.fullmatch(buffer.name):
            raise UsageError(f"a buffer cannot be named {buffer.name!r}")
        tensor = buffer.tensor
        entry = {
            "name": buffer.name,
            "address": buffer.address,
            "file": f"{buffer.name}.bin",
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
        }
        entries.append(entry if tensor.is_contiguous() else entry | {"strides": list(tensor.stride())})
        elements = torch.empty(tensor.numel(), dtype=tensor.dtype)
        elements.view(tensor.shape).copy_(tensor)
        _write(folder / f"{buffer.name}.bin", elements.view(torch.uint8).numpy().tobytes())
    description = {
        "version": _VERSION,
        "grid": launch.grid,
        "block": launch.block,
        "cluster": launch.cluster,
        "smem": launch.smem,
        "params": [param.hex() for param in launch.params],
        "buffers": entries,
        **({"programmatic": True} if launch.programmatic else {}),
    }
    _write(folder / "kernel.ptx", launch.ptx.encode())
    _write(folder / "launch.json", json.dumps(description, indent=1).encode() + b"\n")


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        try:
            scratch.write_bytes(content)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error


def load_launch(folder: Path) -> Launch:
    """Reads a launch into memory of its own. Running it does not change the folder."""
    text = _read(folder, "launch.json", _MOST_TEXT_BYTES)
    try:
        description = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{folder / 'launch.json'} is not JSON: {error}") from error
    if _field(description, "version", int) != _VERSION:
        raise UsageError(f"launch.json has version {description['version']}, and only {_VERSION} can be read")
    entries = [_entry(item) for item in _field(description, "buffers", list)]
    if len({entry.name for entry in entries}) != len(entries):
        raise UsageError("launch.json has two buffers of one name")
    texts = _field(description, "params", list)
    try:
        params = tuple(map(bytes.fromhex, texts))
    except (TypeError, ValueError) as error:
        raise UsageError("launch.json: each of params must be bytes in hex") from error
    launch = Launch(
        _read(folder, "kernel.ptx", _MOST_TEXT_BYTES).decode(errors="replace"),
        _dim3(description, "grid"),
        _dim3(description, "block"),
        _dim3(description, "cluster"),
        _field(description, "smem", int),
        params,
        _load_buffers(folder, entries),
        "programmatic" in description and _field(description, "programmatic", bool),
    )
    validate(launch)
    return launch


def _read(folder: Path, name: str, most_bytes: int) -> bytes:
    path = folder / name
    try:
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{name!r} lies outside the launch folder {folder}")
        if not path.is_file():
            raise UsageError(f"the launch folder {folder} has no file {name!r}")
        if path.stat().st_size > most_bytes:
            raise UsageError(f"{path} has {path.stat().st_size} bytes, and should have at most {most_bytes}")
        return path.read_bytes()
    except UsageError:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # A name with a null in it, or a loop of links.
        raise UsageError(f"cannot read {name!r} in {folder}: {error}") from error


def _field(parent: Any, name: str, kind: type) -> Any:
    if not isinstance(parent, dict) or type(parent.get(name)) is not kind:
        wanted = {int: "an integer", list: "a list", str: "a string", bool: "true or false"}[kind]
        raise UsageError(f"launch.json: {name} is missing or is not {wanted}")
    return parent[name]


def _sizes(parent: Any, name: str) -> tuple[int, ...]:
    sizes = _field(parent, name, list)
    if len(sizes) > MOST_AXES or not all(type(size) is int and 0 <= size <= _MOST_SPAN_BYTES for size in sizes):
        raise UsageError(f"launch.json: {name} must be at most {MOST_AXES} sizes, none negative or huge")
    return tuple(sizes)


def _dim3(parent: Any, name: str) -> Dim3:
    sizes = _sizes(parent, name)
    if len(sizes) != 3:
        raise UsageError(f"launch.json: {name} must be three sizes")
    return sizes[0], sizes[1], sizes[2]


@dataclass(frozen=True)
class _Entry:
    name: str
    address: int
    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.address + span(self.shape, self.strides) * self.dtype.itemsize


def _entry(item: Any) -> _Entry:
    name, dtype, shape = _field(item, "name", str), _field(item, "dtype", str), _sizes(item, "shape")
    if not _NAME.fullmatch(name):
        raise UsageError(f"launch.json: a buffer cannot be named {name!r}")
    if dtype not in _DTYPES:
        raise UsageError(f"launch.json: buffer {name} has the unknown dtype {dtype!r}")
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = _sizes(item, "strides") if "strides" in item else dense
    if len(strides) != len(shape):
        raise UsageError(f"launch.json: buffer {name} needs a stride for each size")
    entry = _Entry(name, _field(item, "address", int), _field(item, "file", str), _DTYPES[dtype], shape, strides)
    if max(entry.end - entry.address, math.prod(size or 1 for size in shape)) > _MOST_SPAN_BYTES:
        raise UsageError(f"launch.json: buffer {name} is too large")
    if not 0 <= entry.address < 1 << 64 or entry.address % entry.dtype.itemsize:
        raise UsageError(f"launch.json: buffer {name} cannot be at address {entry.address}")
    return entry


def _load_buffers(folder: Path, entries: list[_Entry]) -> tuple[Buffer, ...]:
    """Buffers whose spans overlap, such as slices of one tensor, share memory as they did when they were saved."""
    groups: list[list[_Entry]] = []
    for entry in sorted(entries, key=lambda entry: entry.address):
        if not groups or entry.address >= max(member.end for member in groups[-1]):
            groups.append([])
        groups[-1].append(entry)
    tensors = {}
    for group in groups:
        start = group[0].address // 8 * 8
        memory = untouched_zeros([(max(entry.end for entry in group) - start) // 8 * 8 + 8], torch.uint8)
        for entry in group:
            offset = (entry.address - start) // entry.dtype.itemsize
            tensors[entry.name] = memory.view(entry.dtype).as_strided(entry.shape, entry.strides, offset)
            _fill(tensors[entry.name], entry, folder)
    return tuple(Buffer(entry.name, entry.address, tensors[entry.name]) for entry in entries)


def _fill(tensor: torch.Tensor, entry: _Entry, folder: Path) -> None:
    size = tensor.numel() * tensor.element_size()
    content = _read(folder, entry.file, size)
    if len(content) != size:
        raise UsageError(f"{folder / entry.file} has {len(content)} bytes, and buffer {entry.name} needs {size}")
    if size:
        elements = torch.frombuffer(bytearray(content), dtype=entry.dtype).view(entry.shape)
        distinct = tuple(slice(None if stride else 1) for stride in entry.strides)
        tensor[distinct].copy_(elements[distinct])
