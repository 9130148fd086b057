"""Turns a compiled Triton kernel and its arguments into a launch, as Triton's own launcher would for a GPU."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch

from fmhatune.emulator.core import validate
from fmhatune.emulator.launch import Buffer, Launch, aligned_bytes
from fmhatune.emulator.tensor_map import TensorMap
from fmhatune.errors import UsageError

_SCALAR_TYPES = {
    "i1": torch.bool,
    "u1": torch.bool,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64},
}
_ELEMENT_TYPES = _SCALAR_TYPES | {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


class _Parameters:
    """The kernel's parameters and buffers, gathered argument by argument."""

    def __init__(self, descriptor_layouts: Sequence[dict[str, Any]]) -> None:
        self.params: list[bytes] = []
        self.buffers: list[Buffer] = []
        self._layouts = iter(descriptor_layouts)  # What the compiler chose for each descriptor that TMA reads.

    def add(self, name: str, kind: Any, value: Any) -> None:
        """Adds one argument, whose `kind` is its entry in the kernel's signature."""
        if isinstance(kind, tuple):
            if not isinstance(value, tuple) or len(value) != len(kind):
                raise UsageError(f"argument {name} must be a tuple of {len(kind)}")
            for n, (item_kind, item) in enumerate(zip(kind, value, strict=True)):
                self.add(f"{name}.{n}", item_kind, item)
        elif kind.startswith("*"):
            self._check_element_type(name, kind.removeprefix("*").removeprefix("k"), value)
            self.add_pointer(name, value)
        elif kind.startswith("tensordesc<"):
            self._add_descriptor(name, kind, value)
        elif kind in _SCALAR_TYPES:
            self._add_scalar(name, kind, value)
        elif kind != "constexpr":
            raise UsageError(f"the emulator cannot pass argument {name}, of type {kind}")

    def add_pointer(self, name: str, tensor: torch.Tensor | None) -> None:
        self.params.append(struct.pack("Q", 0 if tensor is None else tensor.data_ptr()))
        if tensor is not None:
            self.buffers.append(Buffer(name, tensor.data_ptr(), tensor.detach()))

    def _check_element_type(self, name: str, element: str, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
            raise UsageError(f"argument {name} must be a CPU tensor")
        if _ELEMENT_TYPES.get(element) != tensor.dtype:
            raise UsageError(f"argument {name} was compiled for {element}, and is a tensor of {tensor.dtype}")

    def _add_scalar(self, name: str, kind: str, value: Any) -> None:
        dtype = _SCALAR_TYPES[kind]
        if isinstance(value, int | float) and dtype.is_floating_point:
            packed = torch.tensor([value], dtype=dtype).view(torch.uint8).numpy().tobytes()
        else:
            try:
                packed = int.to_bytes(value, dtype.itemsize, "little", signed=dtype.is_signed)
            except (TypeError, OverflowError):
                raise UsageError(f"argument {name} was compiled for {kind}, and is {value!r}") from None
        self.params.append(packed)

    def _add_descriptor(self, name: str, kind: str, descriptor: Any) -> None:
        if not hasattr(descriptor, "block_shape"):
            raise UsageError(f"argument {name} must be a TensorDescriptor")
        tensor, shape, strides = descriptor.base, list(descriptor.shape), list(descriptor.strides)
        element, _, rest = kind.removeprefix("tensordesc<").partition("[")
        self._check_element_type(name, element, tensor)
        block = [int(size) for size in rest.partition("]")[0].split(",")]
        if list(descriptor.block_shape) != block:
            raise UsageError(f"argument {name} was compiled for the block {block}, not {list(descriptor.block_shape)}")
        layout = next(self._layouts, None)
        if (
            not layout
            or layout["fp4_padded"]
            or descriptor.padding != "zero"
            or getattr(descriptor, "round_f32_to_tf32", False)
        ):
            raise UsageError(
                f"argument {name}: only descriptors for TMA, padded with zeros and unconverted, are emulated"
            )
        byte_strides = [stride * tensor.element_size() for stride in reversed(strides[:-1])]
        box = layout["block_size"][::-1]
        tensor_map = TensorMap(
            tensor.data_ptr(), layout["elem_type"], shape[::-1], byte_strides, box, layout["swizzle"]
        )
        self.params.append(tensor_map.pack())
        self.params += [struct.pack("i", size) for size in shape]
        self.params += [struct.pack("q", stride) for stride in strides]
        self.buffers.append(Buffer(name, tensor.data_ptr(), tensor.detach()))


def _check_specialization(source: Any, values: dict[str, Any]) -> None:
    """Refuses arguments that break what the kernel was compiled to assume."""
    names = source.fn.arg_names
    for path, constant in source.constants.items():
        name = names[path[0]]
        if len(path) == 1 and isinstance(constant, int | float) and values.get(name, constant) != constant:
            raise UsageError(f"argument {name} was compiled as {constant}, and is {values[name]!r}")
    for path, attributes in source.attrs.items():
        value = values.get(names[path[0]])
        number = value.data_ptr() if isinstance(value, torch.Tensor) else value
        divisor = dict(attributes).get("tt.divisibility", 1)
        if isinstance(number, int) and number % divisor:
            raise UsageError(f"argument {names[path[0]]} was compiled as a multiple of {divisor}, and is not one")


def triton_launch(kernel: Any, grid: Sequence[int], /, *arguments: Any, **keywords: Any) -> Launch:
    """The launch that `kernel[grid](*arguments, **keywords)` would make on a GPU. It has not run.

    `kernel` comes from `triton.compile`, or from a launch or a warm-up on a GPU. Tensors must be on the CPU, and become
    buffers with their parameters' names. Arguments that were compiled in as constants may be left out.
    """
    if "ptx" not in getattr(kernel, "asm", ()) or not hasattr(kernel.src, "fn"):
        raise UsageError("the kernel must be one that triton.compile has made for CUDA from a Python function")
    if not 1 <= len(grid) <= 3:
        raise UsageError(f"a grid cannot be {list(grid)}")
    source, metadata = kernel.src, kernel.metadata
    names = source.fn.arg_names
    if len(arguments) > len(names) or not set(keywords) <= set(names[len(arguments) :]):
        raise UsageError(f"the kernel takes {', '.join(names)}, each once")
    values = dict(zip(names, arguments, strict=False)) | keywords
    _check_specialization(source, values)
    parameters = _Parameters(getattr(metadata, "tensordesc_meta", None) or ())
    for position, name in enumerate(names):
        if (position,) in source.constants:
            continue
        if name not in values:
            raise UsageError(f"argument {name} is missing")
        parameters.add(name, source.signature[name], values[name])

    # A kernel ends with two more parameters: memory for the descriptors that it makes, and memory for the profiler.
    x, y, z = (*grid, 1, 1)[:3]
    ctas = (x * metadata.num_ctas, y, z)
    for scratch in ("global_scratch", "profile_scratch"):
        size = getattr(metadata, f"{scratch}_size") * math.prod(ctas)
        parameters.add_pointer(
            scratch, aligned_bytes(size, getattr(metadata, f"{scratch}_align")) if size > 0 else None
        )
    threads, cluster = (32 * metadata.num_warps, 1, 1), (metadata.num_ctas, 1, 1)
    launch = Launch(
        kernel.asm["ptx"], ctas, threads, cluster, metadata.shared, tuple(parameters.params), tuple(parameters.buffers)
    )
    validate(launch)
    return launch
