"""One call of an attention kernel, whoever runs it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fmhatune.records import Status
from fmhatune_kernels.problem import Problem

TENSOR_NAMES = ("q", "k", "v", "o", "lse", "starts_q", "starts_k")


class Extras(NamedTuple):
    """Of a kernel with a window, a soft cap or a packed batch. It ignores those of the three that it lacks."""

    left: int
    right: int
    softcap: float
    starts_q: torch.Tensor | None = None
    starts_k: torch.Tensor | None = None


def extras_of(problem: Problem, *starts: torch.Tensor) -> Extras | None:
    return Extras(*problem.reach, problem.softcap or 1.0, *starts) if problem.spec.has_extras else None


class Call(NamedTuple):
    """`lse` is touched only if `store_lse`. `sm_count` caps a persistent grid; by default it is the device's."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    o: torch.Tensor
    lse: torch.Tensor
    scale: float
    store_lse: bool
    sm_count: int | None = None
    extras: Extras | None = None

    def arguments(self, device_sm_count: int) -> list[Any]:
        """In the order of `fmhatune_kernels.device.signature`."""
        operands = map(_with_regular_strides, (self.q, self.k, self.v, self.o))
        scalars = (self.scale, int(self.store_lse), self.sm_count or device_sm_count)
        return [*operands, self.lse, *scalars, *(self.extras or ())]


# A kernel writes the call's O, or returns one that it made itself.
Kernel = Callable[[Call], torch.Tensor | None]


class Fault(Exception):
    """A kernel did something wrong that is no matter of values."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status: Status = status


def _with_regular_strides(tensor: torch.Tensor) -> torch.Tensor:
    """torch allows a dimension of size 1 any stride. TMA wants a multiple of 16 bytes even there."""
    if all(step and step % 8 == 0 for step in tensor.stride()[:-1]):
        return tensor
    strides = [
        tensor.shape[-1] if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.as_strided(tensor.shape, strides)
