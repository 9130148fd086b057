"""Launches attention on a GPU. What a call's shapes decide is worked out once, so that a repeat costs microseconds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fmhatune.errors import UsageError
from fmhatune.families import ARCHS
from fmhatune.runtime.arguments import Options, make_call, problem_of, settle_if_empty
from fmhatune.runtime.library import load_function
from fmhatune.runtime.sources import source_named
from fmhatune_kernels.problem import Problem

_MOST_RECIPES = 4096


class _Recipe(NamedTuple):
    function: Callable[..., None]
    scalars: tuple[Any, ...]
    lse_shape: torch.Size | None
    unused_lse: torch.Tensor | None


_RECIPES: dict[tuple[Any, ...], _Recipe] = {}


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
    return load_function(source_named(source).library(arch, name, problem)), sm_count


def launch(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, starts: tuple[torch.Tensor, ...], options: Options, source: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """O, and the LSE if it is asked for. A packed batch comes as a batch of 1, with contiguous int32 `starts`."""
    layouts = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype
    key = layouts, q.device, k.device, v.device, options, source
    try:
        recipe = _RECIPES.get(key)
    except TypeError:  # What cannot be hashed is refused below.
        recipe = None
    if recipe is None or (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15:
        return _first_time(q, k, v, starts, options, source, key)
    function, scalars, lse_shape, unused_lse = recipe
    o = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = lse_shape and q.new_empty(lse_shape, dtype=torch.float32)
    function(q, k, v, o, unused_lse if lse_shape is None else lse, *scalars, *starts)
    return o, lse  # type: ignore[return-value]


def _first_time(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: tuple[torch.Tensor, ...],
    options: Options,
    source: str,
    key: tuple[Any, ...],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    problem = problem_of(q, k, v, options)
    function, sm_count = kernel_for(source, q.device, problem)
    call = make_call(problem, q, k, v, options.scale, *starts)
    if not settle_if_empty(call):
        function(*(arguments := call.arguments(sm_count)))
        pairs = zip((q, k, v), arguments, strict=False)
        if all((given.data_ptr(), given.stride()) == (used.data_ptr(), used.stride()) for given, used in pairs):
            if len(_RECIPES) >= _MOST_RECIPES:
                _RECIPES.clear()
            lse = (call.lse.shape, None) if problem.lse else (None, call.lse)
            _RECIPES[key] = _Recipe(function, tuple(arguments[5 : len(arguments) - len(starts)]), *lse)
    return call.o, call.lse if problem.lse else None
