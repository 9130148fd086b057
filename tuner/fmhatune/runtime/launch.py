"""Launches attention on a GPU. What a call's shapes decide is worked out once, so that a repeat costs microseconds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fmhatune.errors import UsageError
from fmhatune.families import ARCHS
from fmhatune.runtime.arguments import Options, make_call, problem_of, settle_if_empty
from fmhatune.runtime.library import load_function
from fmhatune.runtime.sources import source_named
from fmhatune_kernels.problem import Problem

_MOST_RECIPES = 4096


@dataclass(frozen=True, slots=True)
class _Recipe:
    function: Callable[..., None]
    scalars: tuple[Any, ...]
    lse_shape: torch.Size | None
    unused_lse: Tensor | None
    new_output: Callable[[], Tensor]
    fits: Callable[[Tensor, Tensor, Tensor], bool]


_RECIPES: dict[tuple[Any, ...], _Recipe] = {}
# By options and source alone. A model's layers repeat one shape, and `fits` is quicker than building a key.
_LATEST: dict[tuple[Any, ...], _Recipe] = {}


def card(device: torch.device) -> tuple[str, str, int]:
    """Its architecture, name and number of SMs."""
    if device.type != "cuda":
        raise UsageError(f"attention takes CUDA tensors, and these are on {device}: fmhatune.emulate runs on a CPU")
    found = torch.cuda.get_device_properties(device)
    if (arch := f"sm{found.major}{found.minor}") not in ARCHS:
        raise UsageError(f"the {found.name} has arch {arch}, and there are kernels for {' and '.join(ARCHS)}")
    return arch, found.name, found.multi_processor_count


def kernel_for(source: str, device: torch.device, problem: Problem) -> tuple[Callable[..., None], int]:
    """With the card's number of SMs."""
    arch, name, sm_count = card(device)
    return load_function(source_named(source).library(arch, name, problem, sm_count)), sm_count


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    """The one that torch.compile's code uses spares a trip through the dispatcher, but knows only the current GPU."""
    layout, dtype, index = (tuple(like.shape), like.stride()), like.dtype, like.get_device()
    plain = partial(torch.empty_strided, *layout, dtype=dtype, device=like.device)
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct is None or not like.is_cuda:
        return plain
    current, quick = torch._C._cuda_getDevice, partial(direct, *layout, dtype)
    return quick if torch.cuda.device_count() == 1 else lambda: quick() if current() == index else plain()


def _likeness(q: Tensor, k: Tensor, v: Tensor) -> Callable[[Tensor, Tensor, Tensor], bool]:
    """torch.compile's check of all that `_key` reads from tensors. It may say no to like ones, as when k is v."""
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return cast(Callable[..., bool], guards(q, k, v, dynamic_dims_sizes=None, dynamic_dims_strides=None).check)
    except (AttributeError, TypeError):
        return lambda *_: False


def _key(q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], source: str) -> tuple[Any, ...]:
    return (
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.get_device(), k.get_device(), v.get_device(), q.requires_grad or k.requires_grad or v.requires_grad,
        options, source,
    )  # fmt: skip


def again(q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, ...], options: tuple[Any, ...], source: str) -> Any:
    """What `launch` returns, for a call that is like an earlier one and so needs no checks. For any other, None."""
    try:
        recipe = _LATEST[options, source]
        if not recipe.fits(q, k, v):
            recipe = _LATEST[options, source] = _RECIPES[_key(q, k, v, options, source)]
    except (KeyError, TypeError, AttributeError):
        return None
    # The compiled launcher would refuse a misaligned address too, but its first error takes a second to raise.
    if (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15:
        return None
    o = recipe.new_output()
    lse = q.new_empty(recipe.lse_shape, dtype=torch.float32) if recipe.lse_shape else recipe.unused_lse
    recipe.function(q, k, v, o, lse, *recipe.scalars, *starts)
    return o, lse


def launch(q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, ...], options: Options, source: str) -> Any:
    """O, and an LSE that means nothing unless asked for. A packed batch is a batch of 1, with int32 `starts`."""
    if done := again(q, k, v, starts, options, source):
        return done
    problem = problem_of(q, k, v, options)
    function, sm_count = kernel_for(source, q.device, problem)
    call = make_call(problem, q, k, v, options.scale, *starts)
    if not settle_if_empty(call):
        function(*(arguments := call.arguments(sm_count)))
        if all(map(_as_given, (q, k, v), arguments)):
            if len(_RECIPES) >= _MOST_RECIPES:
                _RECIPES.clear()
                _LATEST.clear()
            scalars = tuple(arguments[5 : len(arguments) - len(starts)])
            lse_shape, unused = (call.lse.shape, None) if problem.lse else (None, call.lse)
            recipe = _Recipe(function, scalars, lse_shape, unused, _allocator(call.o), _likeness(q, k, v))
            _LATEST[options, source] = _RECIPES[_key(q, k, v, options, source)] = recipe
    return call.o, call.lse


def _as_given(given: Tensor, used: Tensor) -> bool:
    return not given.requires_grad and (given.data_ptr(), given.stride()) == (used.data_ptr(), used.stride())
