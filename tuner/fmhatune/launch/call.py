"""One call of a kernel: its values by name, and how a signature turns them into positional arguments."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch

from fmhatune.records import Status
from fmhatune_kernels.signature import Argument, Signature, Size, with_role

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "float32": torch.float32,
    "int32": torch.int32,
}
TMA_ALIGNMENT = 16  # bytes

# A call may hold more names than a kernel takes. Its `sm_count` caps a persistent grid, and is by default the device's.
Call = Mapping[str, Any]
Allocate = Callable[..., torch.Tensor]  # Takes a shape, and a `dtype` by name.


class Kernel(Protocol):
    @property
    def signature(self) -> Signature: ...

    @property
    def sm_count(self) -> int:
        """That of the device that it runs on."""

    def __call__(self, call: Call) -> Mapping[str, torch.Tensor] | None:
        """Writes the call's outputs. A peer that allocates its own returns them by name instead."""


class Fault(Exception):
    """A kernel misbehaved in some other way than by a wrong value."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status: Status = status


def shape_of(argument: Argument, signature: Signature, call: Call) -> tuple[int, ...]:
    """The shape of an output or a workspace, from the call's inputs and scalars."""
    sizes: dict[Size, Any] = {scalar.name: call.get(scalar.name) for scalar in with_role(signature, "scalar")}
    for tensor in with_role(signature, "input"):
        if is_wanted(tensor, call):
            sizes.update(zip(tensor.shape, call[tensor.name].shape, strict=True))
    return tuple(size if isinstance(size, int) else sizes[size] for size in argument.shape)


def is_wanted(tensor: Argument, call: Call) -> bool:
    return tensor.condition is None or bool(call.get(tensor.condition))


def placeholder_shape(untouched: Argument) -> tuple[int, ...]:
    """A shape with no elements. A plan keeps its placeholders, and they must hold no memory of a CUDA graph's pool."""
    return tuple(size if isinstance(size, int) else 0 for size in untouched.shape)


def completed(
    signature: Signature, call: Call, device_sm_count: int, allocate: Allocate | None = None
) -> dict[str, Any]:
    """The call, with an `sm_count` and with new tensors for the outputs and the workspace that it lacks.

    An optional input that it lacks gets a placeholder, and a condition of 0. By default the new tensors are empty.
    """
    whole = {**call, "sm_count": call.get("sm_count") or device_sm_count}
    allocate = allocate or partial(torch.empty, device=call[with_role(signature, "input")[0].name].device)
    for argument in with_role(signature, "input", "output", "workspace"):
        if argument.condition:
            whole.setdefault(argument.condition, 0)
        if argument.name not in whole:
            shape = shape_of(argument, signature, whole) if is_wanted(argument, call) else placeholder_shape(argument)
            whole[argument.name] = allocate(shape, dtype=DTYPES[argument.dtype])
    return whole


def positional(signature: Signature, call: Call) -> list[Any]:
    """The arguments of the entry point, for a call that has been completed."""

    def value(argument: Argument) -> Any:
        if argument.role == "unused":
            return None
        return with_regular_strides(call[argument.name]) if argument.aligned else call[argument.name]

    return [value(argument) for argument in signature]


def tma_can_read(tensor: torch.Tensor) -> bool:
    *outer, (_, last_stride) = zip(tensor.shape, tensor.stride(), strict=True)
    regular = last_stride == 1 and all(size == 1 or _is_regular(tensor, stride) for size, stride in outer)
    return regular and tensor.data_ptr() % TMA_ALIGNMENT == 0


def _is_regular(tensor: torch.Tensor, stride: int) -> bool:
    return stride > 0 and stride * tensor.element_size() % TMA_ALIGNMENT == 0


def with_regular_strides(tensor: torch.Tensor) -> torch.Tensor:
    """torch allows a dimension of size 1 any stride. TMA wants a multiple of 16 bytes even there."""
    if all(_is_regular(tensor, stride) for stride in tensor.stride()[:-1]):
        return tensor
    strides = [
        tensor.shape[-1] if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.as_strided(tensor.shape, strides)
