"""Launches a kernel for a public call. What the shapes decide is planned once, so that a repeat costs microseconds.

A call's inputs are its operands, such as Q, K and V, and after them any small vectors. The caller checks the vectors
every time. The operands are checked when the call is planned, and then only recognised.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fmhatune.launch.call import TMA_ALIGNMENT, Call, completed, is_wanted, positional, tma_can_read
from fmhatune.runtime import shortcuts
from fmhatune.runtime.backend import LoadedKernel, current_backend
from fmhatune.runtime.sources import source_named
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import with_role

_MOST_PLANNED = 4096

Tensors = Sequence[Tensor]


@dataclass(frozen=True, slots=True)
class _PlannedCall:
    """`arrange` takes the inputs, what the `allocators` make and the `constants`, to the entry point's order."""

    entry_point: Callable[..., None]
    fits: Callable[..., bool]
    allocators: tuple[Callable[[], Tensor], ...]
    constants: tuple[Any, ...]
    arrange: Callable[[tuple[Any, ...]], tuple[Any, ...]]


def _layout(operands: Tensors) -> tuple[Any, ...]:
    return tuple([(each.shape, each.stride(), each.dtype, each.get_device(), each.requires_grad) for each in operands])


def repeat(operands: Tensors, vectors: Tensors, key: tuple[Any, ...]) -> list[Tensor] | None:
    """Launches a call that is like a planned one, and so needs no checks. For any other call it gives None.

    `key` holds all that decides the plan, apart from the operands. The result starts with the kernel's outputs,
    but for any that the caller gave as an operand.
    """
    backend = current_backend()
    try:
        # A model's layers repeat one shape, and `fits` is quicker than reading the layout.
        planned: _PlannedCall = backend.latest[key]
        if not planned.fits(*operands):
            planned = backend.latest[key] = backend.by_layout[key, _layout(operands)]
    except (KeyError, TypeError, AttributeError):
        return None
    # The entry point would refuse a misaligned address too, but its first error takes a second to raise.
    for operand in operands:
        if operand.data_ptr() % TMA_ALIGNMENT:
            return None
    fresh = [allocate() for allocate in planned.allocators]
    planned.entry_point(*planned.arrange((*operands, *vectors, *fresh, *planned.constants)))
    return fresh


def _plan(kernel: LoadedKernel, call: Call, operands: Sequence[str], vectors: Sequence[str]) -> _PlannedCall:
    outputs = (each for each in with_role(kernel.signature, "output") if each.name not in operands)
    fresh = (*outputs, *with_role(kernel.signature, "workspace"))
    left_out = (each for each in with_role(kernel.signature, "input") if each.name not in (*operands, *vectors))
    constants = (*with_role(kernel.signature, "scalar", "unused"), *left_out)
    order = [*operands, *vectors, *(argument.name for argument in (*fresh, *constants))]

    def placeholder(tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor

    return _PlannedCall(
        entry_point=kernel.entry_point,
        fits=shortcuts.likeness_check([call[name] for name in operands]),
        allocators=tuple(
            (shortcuts.allocator if is_wanted(each, call) else placeholder)(call[each.name]) for each in fresh
        ),
        constants=tuple(None if each.role == "unused" else call[each.name] for each in constants),
        arrange=itemgetter(*(order.index(argument.name) for argument in kernel.signature)),
    )


def readable(operand: Tensor) -> Tensor:
    """The operand, or a copy if TMA cannot read it where it is."""
    return operand.detach() if tma_can_read(operand) else operand.detach().clone(memory_format=torch.contiguous_format)


def launch(
    problem: Problem,
    source: str,
    operands: Mapping[str, Tensor],
    vectors: Mapping[str, Tensor],
    scalars: Mapping[str, Any],
    key: tuple[Any, ...],
    settle_if_empty: Callable[[Call], bool],
) -> list[Tensor]:
    """Launches a checked call with the source's kernel, and plans its repeats. Gives the kernel's outputs.

    An output that was not asked for is a placeholder.
    """
    backend, given = current_backend(), list(operands.values())
    kernel = backend.load(source_named(source), given[0].device, problem)
    in_reach = {name: readable(operand) for name, operand in operands.items()}
    call = completed(kernel.signature, {**in_reach, **vectors, **scalars}, kernel.sm_count)
    if not settle_if_empty(call):
        arguments = positional(kernel.signature, call)
        kernel.entry_point(*arguments)
        passed = {argument.name: value for argument, value in zip(kernel.signature, arguments, strict=True)}
        if all(_passed_as_given(operand, passed[name]) for name, operand in operands.items()):
            if len(backend.by_layout) >= _MOST_PLANNED:
                backend.by_layout.clear()
                backend.latest.clear()
            planned = _plan(kernel, {**call, **operands}, list(operands), list(vectors))
            backend.latest[key] = backend.by_layout[key, _layout(given)] = planned
    return [call[output.name] for output in with_role(kernel.signature, "output")]


def _passed_as_given(given: Tensor, passed: Tensor) -> bool:
    return not given.requires_grad and (given.data_ptr(), given.stride()) == (passed.data_ptr(), passed.stride())
