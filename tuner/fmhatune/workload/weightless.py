"""Runs a model that has no weights, to see the shapes that it passes around.

Tensors on torch's meta device have a shape and no values, which is enough for all but the few places where a model
branches on a value, as in routing tokens to experts. Those values are small. So an operation on any large tensor runs
on the meta device, and the rest run on the CPU, with zeros for what is unknown.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

_MOST_ELEMENTS = 2**13
_META = torch.device("meta")


def _is_large(tensor: Tensor) -> bool:
    """Integers and booleans that have values keep them at any size, since masks are made of them."""
    return (tensor.is_meta or tensor.is_floating_point()) and tensor.numel() > _MOST_ELEMENTS


def _on_cpu(value: Any) -> Any:
    return torch.zeros_like(value, device="cpu") if isinstance(value, Tensor) and value.is_meta else value


def _on_meta(value: Any) -> Any:
    """Scalars stay on the CPU, which torch allows, since one may be the index of an expert."""
    if isinstance(value, torch.device):
        return _META
    return value.to(_META) if isinstance(value, Tensor) and value.ndim else _on_cpu(value)


class Weightless(TorchFunctionMode):
    """Inside it, a model that was built on the meta device takes CPU inputs, and gives meaningless outputs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Any = (args, kwargs or {})
        if func.__name__ == "__get__":
            answer = func(*args)
            return torch.device("cpu") if isinstance(answer, torch.device) else answer
        values: list[Any] = []
        map_aggregate(arguments, values.append)
        tensors = [value for value in values if isinstance(value, Tensor)]
        if any(map(_is_large, tensors)):
            arguments = map_aggregate(arguments, _on_meta)
        elif any(tensor.is_meta for tensor in tensors):
            arguments = map_aggregate(arguments, _on_cpu)
        return func(*arguments[0], **arguments[1])
