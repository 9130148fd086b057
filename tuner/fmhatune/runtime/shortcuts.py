"""The private parts of torch that make a repeated call cheap. No other module names one.

Each is looked up when it is needed. A torch that lacks one gives the same results, by a slower public route.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter, mul
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling


def _private(name: str) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        return None


# Without these two, something might always be tracing.
_dispatch_modes = _private("_C._len_torch_dispatch_stack") or (lambda: 1)
_jit_is_tracing = _private("_C._is_tracing") or (lambda: True)


def may_skip_dispatcher(tensor: Any) -> bool:
    """Whether nothing traces this call. The dispatcher would double its cost."""
    return not is_dynamo_compiling() and type(tensor) is Tensor and not _dispatch_modes() and not _jit_is_tracing()


def _empty_strided(dtype: torch.dtype, device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...]], Tensor]:
    """Makes tensors of a shape and strides. torch.compile's way is quicker, but knows only the current GPU."""
    public = partial(torch.empty_strided, dtype=dtype, device=device)
    direct, current_device = _private("_C._dynamo.guards._empty_strided_cuda"), _private("_C._cuda_getDevice")
    if not (device.type == "cuda" and direct and current_device):
        return public
    alone, index = torch.cuda.device_count() == 1, device.index

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return direct(shape, strides, dtype) if alone or current_device() == index else public(shape, strides)

    return allocate


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """Makes new tensors like this one."""
    return partial(_empty_strided(like.dtype, like.device), tuple(like.shape), like.stride())


def any_allocator(dtype: torch.dtype, device: torch.device) -> Callable[[tuple[int, ...]], Tensor]:
    """Makes new contiguous tensors of any shape."""
    empty_strided = _empty_strided(dtype, device)
    return lambda shape: empty_strided(shape, tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1])


def likeness_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's check that other tensors have these shapes, strides, types and devices.

    It may say no to like ones, as when K is V.
    """
    try:
        guards = _private("_C._dynamo.guards.TensorGuards")
        check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return lambda *_: False
    return check
