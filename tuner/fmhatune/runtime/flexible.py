"""A planned call that leaves the lengths open, for decoding, where they change at every step.

`runtime.planned` recognises exact shapes, which is quicker for a repeat and slow for each new one. Here every call of
a class of sizes does the same work: it looks the plan up, allocates its outputs, and launches.
"""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from fmhatune.launch.call import (
    TMA_ALIGNMENT,
    Call,
    completed,
    is_wanted,
    with_regular_strides,
)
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


class _Fresh(NamedTuple):
    """An output or a workspace. Each of `open_sizes` is an axis of it, and the input and axis that give its size."""

    name: str
    first_shape: tuple[int, ...]
    open_sizes: list[tuple[int, str, int]]
    allocate: Callable[[tuple[int, ...]], Tensor]


class FlexiblePlan:
    """Launches one kernel on calls that have the same optional inputs and scalars as a first one, and any sizes."""

    def __init__(self, kernel: LoadedKernel, first: Call, scalars: Mapping[str, Any]) -> None:
        signature = kernel.signature
        optional = (each for each in with_role(signature, "input") if each.condition)
        conditions = {str(each.condition): int(each.name in first) for each in optional}
        call = completed(signature, {**conditions, **scalars, **first}, kernel.sm_count)
        fresh = [each for each in with_role(signature, "output", "workspace") if is_wanted(each, call)]
        varying = {*first, *(each.name for each in fresh)}
        self._constants = {each.name: call.get(each.name) for each in signature if each.name not in varying}
        inputs = [each for each in with_role(signature, "input") if each.name in first]
        axes = {size: (each.name, axis) for each in reversed(inputs) for axis, size in enumerate(each.shape)}

        def fresh_tensor(argument: Argument) -> _Fresh:
            like = call[argument.name]
            open_sizes = [
                (at, *axes[size]) for at, size in enumerate(argument.shape) if isinstance(size, str) and size in axes
            ]
            return _Fresh(
                argument.name, tuple(like.shape), open_sizes, shortcuts.any_allocator(like.dtype, like.device)
            )

        self._fresh = list(map(fresh_tensor, fresh))
        self._entry_point, self._arrange = kernel.entry_point, itemgetter(*(each.name for each in signature))

    def completed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The whole call, with new tensors for the workspace and for the outputs that `values` lacks."""
        call = {**self._constants, **values}
        for name, first_shape, open_sizes, allocate in self._fresh:
            if name not in call:
                shape = list(first_shape)
                for at, source, axis in open_sizes:
                    shape[at] = call[source].size(axis)
                call[name] = allocate(tuple(shape))
        return call

    def launch(self, call: Call) -> None:
        self._entry_point(*self._arrange(call))
