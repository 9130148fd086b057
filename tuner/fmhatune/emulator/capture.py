"""Gets launches by running a built kernel's own host code against stand-ins for CUDA."""

import ctypes
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from struct import pack, unpack
from typing import Any

import torch

from fmhatune.emulator.entries import isolate_entry, parameter_sizes
from fmhatune.emulator.launch import Buffer, Launch
from fmhatune.emulator.tensor_map import DRIVER_TYPES, TensorMap
from fmhatune.emulator.toolchain import cached, compile_into, cxx_compiler
from fmhatune.errors import UsageError

_HOST = Path(__file__).with_name("host.c")

# The numbers of DLPack's and tvm-ffi's C interfaces.
_CUDA_DEVICE = 2
_NONE, _INT, _BOOL, _FLOAT, _ADDRESS, _TENSOR, _ARRAY = 0, 1, 2, 3, 4, 7, 71
_TYPE_CODES = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), 0),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32, torch.uint64), 1),
    **dict.fromkeys((torch.float16, torch.float32, torch.float64), 2),
    torch.bfloat16: 4,
    torch.bool: 6,
    torch.float8_e4m3fn: 10,
    torch.float8_e5m2: 12,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Value(ctypes.Structure):
    _fields_ = (("type", c_int64), ("payload", c_int64))


class _Array(ctypes.Structure):
    _fields_ = (("header", c_uint64 * 3), ("items", POINTER(_Value)), ("size", c_int64), ("capacity", c_int64))


_Launched = ctypes.CFUNCTYPE(None, c_char_p, *[POINTER(c_uint32)] * 3, c_uint64, POINTER(c_void_p), c_int32)
_EncodeMap = ctypes.CFUNCTYPE(
    c_int32, c_void_p, c_int32, c_uint32, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int32] * 4
)


def _type_code(dtype: torch.dtype) -> int:
    if dtype not in _TYPE_CODES:
        raise UsageError(f"the emulator cannot pass a tensor of {dtype}")
    return _TYPE_CODES[dtype]


@dataclass(frozen=True, eq=False)
class Pointer:
    """An argument for host code that takes a tensor's bare address. The tensor becomes a buffer, and needs a name."""

    tensor: torch.Tensor


class _Arguments:
    """Python values as tvm-ffi passes them, with CPU tensors said to be on a GPU."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self._alive: list[ctypes.Structure] = []
        self.packed = self._pack(values)

    def _pack(self, values: Sequence[Any]) -> ctypes.Array[_Value]:
        return (_Value * len(values))(*map(self._value, values))

    def _pointer(self, kind: int, target: ctypes.Structure) -> _Value:
        self._alive.append(target)
        return _Value(kind, ctypes.addressof(target))

    def _value(self, value: Any) -> _Value:
        if value is None:
            return _Value(_NONE, 0)
        if isinstance(value, int):
            return _Value(_BOOL if isinstance(value, bool) else _INT, value)
        if isinstance(value, float):
            return _Value(_FLOAT, *unpack("q", pack("d", value)))
        if isinstance(value, tuple | list):
            return self._pointer(_ARRAY, _Array((1, _ARRAY, 0), self._pack(value), len(value), len(value)))
        if isinstance(value, Pointer):
            self._value(value.tensor)
            return _Value(_ADDRESS, value.tensor.data_ptr())
        if not isinstance(value, torch.Tensor) or value.device.type != "cpu":
            raise UsageError(
                f"the emulator takes CPU tensors, numbers, tuples and None, not this {type(value).__name__}"
            )
        self.tensors.append(value.detach())
        axes = c_int64 * value.dim()
        element = (_type_code(value.dtype), 8 * value.element_size(), 1)
        layout = (axes(*value.shape), axes(*value.stride()), 0)
        return self._pointer(_TENSOR, _Tensor(value.data_ptr(), _CUDA_DEVICE, 0, value.dim(), *element, *layout))


@lru_cache(maxsize=64)
def _host(code: bytes) -> ctypes.CDLL:
    """A kernel's object file, linked so that it can reach nothing but the stand-ins and the C library."""
    compiler = cxx_compiler()
    command = [*compiler, "-c", "-O1", "-fPIC", "-fvisibility=hidden", "-x", "c", str(_HOST)]
    stand_ins = cached("host.o", [_HOST.read_bytes()], command)
    with tempfile.TemporaryDirectory(dir=stand_ins.parent) as scratch:
        source, library = Path(scratch, "kernel.o"), Path(scratch, "host.so")
        source.write_bytes(code)
        compile_into(library, [*compiler, "-shared", "-Wl,-Bsymbolic,--no-undefined", str(source), str(stand_ins)])
        host = ctypes.CDLL(str(library))
    host.call_host.restype = c_char_p
    return host


class _Driver:
    """Answers the calls that host.c passes on. An exception cannot cross the host code, so `errors` keeps them."""

    def __init__(self, module: str, buffers: tuple[Buffer, ...]) -> None:
        self._module, self._buffers = module, buffers
        self.launches: list[Launch] = []
        self.errors: list[UsageError] = []

    def launch(self, kernel: bytes, grid: Any, block: Any, cluster: Any, smem: int, params: Any, pdl: int) -> None:
        name = kernel.decode(errors="replace")
        ptx = isolate_entry(self._module, name)
        if ptx is None:
            self.errors.append(UsageError(f"kernel.o launches {name}, which kernel.ptx does not hold"))
            return
        values = tuple(ctypes.string_at(params[n], size) for n, size in enumerate(parameter_sizes(ptx)))
        grid, block, cluster = (tuple(sizes[:3]) for sizes in (grid, block, cluster))
        self.launches.append(Launch(ptx, grid, block, cluster, smem, values, self._buffers, bool(pdl)))

    def encode_map(self, packed: int, element_type: int, rank: int, address: int, *layout: Any) -> int:
        sizes, strides, box, element_strides, interleave, swizzle, _promotion, fill = layout
        try:
            if interleave or fill or set(element_strides[:rank]) - {1} or element_type not in DRIVER_TYPES:
                raise UsageError(
                    "a tensor map with interleaving, NaN fill, element strides or this type is not emulated"
                )
            made = TensorMap(
                address, DRIVER_TYPES[element_type], sizes[:rank], strides[: rank - 1], box[:rank], swizzle
            )
            content = made.pack()
        except UsageError as error:
            self.errors.append(error)
            return 1
        ctypes.memmove(packed, content, len(content))
        return 0


def capture_all(folder: Path, arguments: Sequence[Any], names: Sequence[str]) -> list[Launch]:
    """The launches that `fwd` in the folder's kernel.o makes for these arguments, in order. None of them has run.

    `names` names the tensors among the arguments, in order. Every launch has all of them as its buffers, which alias
    the tensors, and holds the PTX of its own kernel alone. The host code runs natively, so trust it as you would any
    library. Raises ValueError if it refuses the arguments.
    """
    try:
        module, code = (folder / "kernel.ptx").read_text().rstrip("\0"), (folder / "kernel.o").read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    packed = _Arguments(arguments)
    if len(names) != len(packed.tensors) or len(set(names)) != len(names):
        raise UsageError(f"{len(packed.tensors)} tensors need as many distinct names, not {list(names)}")
    buffers = tuple(Buffer(name, tensor.data_ptr(), tensor) for name, tensor in zip(names, packed.tensors, strict=True))
    driver = _Driver(module, buffers)
    callbacks = _Launched(driver.launch), _EncodeMap(driver.encode_map)
    refusal = _host(code).call_host(packed.packed, len(arguments), *callbacks)
    if driver.errors:
        raise driver.errors[0]
    if refusal is not None:
        raise UsageError(f"the kernel refuses its arguments: {' '.join(refusal.decode(errors='replace').split())}")
    return driver.launches


def capture(folder: Path, arguments: Sequence[Any], names: Sequence[str]) -> Launch:
    """As `capture_all`, for host code that makes exactly one launch."""
    launches = capture_all(folder, arguments, names)
    if len(launches) != 1:
        raise UsageError(f"the host code made {len(launches)} launches, not one")
    return launches[0]
