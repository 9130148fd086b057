"""A planned call that leaves the lengths open, for decoding, where they change at every step.

`runtime.planned` recognises exact shapes, which is quicker for a repeat and slow for each new one. Here every call of
a class of sizes does the same work: it looks the plan up, allocates its outputs, and launches.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fmhatune.launch.call import DTYPES, TMA_ALIGNMENT, Call, is_wanted, placeholder_shape, with_regular_strides
from fmhatune.runtime import shortcuts
from fmhatune.runtime.backend import LoadedKernel
from fmhatune.runtime.planned import readable
from fmhatune_kernels.signature import Argument, with_role


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel takes this tensor of four dimensions just as it is. It is `tma_can_read`, but quicker."""
    first, second, third, last = tensor.stride()
    misaligned = ((first | second | third) * tensor.itemsize | tensor.data_ptr()) % TMA_ALIGNMENT
    return last == 1 and bool(first and second and third) and not misaligned and not tensor.requires_grad


def made_plain(tensor: Tensor) -> Tensor:
    """The tensor as a kernel takes it. That is a copy only if TMA cannot read it where it is."""
    return with_regular_strides(readable(tensor))


class FlexiblePlan:
    """Launches one kernel on calls that have the same optional inputs and scalars as a first one, and any sizes."""

    def __init__(self, kernel: LoadedKernel, first: Call, scalars: Mapping[str, Any]) -> None:
        signature, self._device = kernel.signature, first["q"].device
        inputs = [each for each in with_role(signature, "input") if each.name in first]
        conditions = {
            each.condition: int(each.name in first) for each in with_role(signature, "input") if each.condition
        }
        self._constants: dict[str, Any] = {**conditions, **scalars, "sm_count": kernel.sm_count}
        self._entry_point, self._arrange = kernel.entry_point, itemgetter(*(each.name for each in signature))
        self._axes = {size: (each.name, axis) for each in reversed(inputs) for axis, size in enumerate(each.shape)}
        self._fixed, self._varying = [], []
        for argument in (each for each in signature if each not in inputs and each.role != "scalar"):
            if argument.role == "unused":
                self._constants[argument.name] = None
            elif not is_wanted(argument, self._constants):
                self._constants[argument.name] = self._empty(argument, placeholder_shape(argument))
            elif all(isinstance(size, int) or size in self._constants for size in argument.shape):
                self._fixed.append((argument.name, shortcuts.allocator(self._allocate(argument, first))))
            else:
                self._varying.append(argument)

    def _empty(self, argument: Argument, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=DTYPES[argument.dtype], device=self._device)

    def _allocate(self, argument: Argument, call: Call) -> Tensor:
        def resolved(size: Any) -> Any:
            if isinstance(size, int) or size in self._constants:
                return self._constants.get(size, size)
            name, axis = self._axes[size]
            return call[name].shape[axis]

        return self._empty(argument, [resolved(size) for size in argument.shape])

    def completed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The whole call, with new tensors for the workspace and for the outputs that `values` lacks."""
        call = {**self._constants, **values}
        for name, allocate in self._fixed:
            call[name] = allocate()
        for argument in self._varying:
            if argument.name not in call:
                call[argument.name] = self._allocate(argument, call)
        return call

    def launch(self, call: Call) -> None:
        self._entry_point(*self._arrange(call))
