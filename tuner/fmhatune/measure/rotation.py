"""The calls that make up one sample, recorded as a CUDA graph. They rotate through more tensors than the L2 holds."""

import gc
import math
from collections.abc import Callable

import torch

from fmhatune.launch.call import Call, Kernel, completed
from fmhatune.operations import bytes_of, flops_of, is_memory_bound
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import signature_of, with_role

_SAMPLE_SECONDS = 4e-3
_MAX_SETS = 1024
# An L2 keeps part of a stream several times its size, and a memory-bound kernel would be credited with those hits.
_L2_MULTIPLE, _MEMORY_BOUND_L2_MULTIPLE = 3, 20


def rotation(problem: Problem, l2_bytes: int, most_sets: int = _MAX_SETS) -> tuple[int, int]:
    """The sets of tensors that a sample goes through, so that each has left the L2 by its next use, and its calls."""
    multiple = _MEMORY_BOUND_L2_MULTIPLE if is_memory_bound(problem) else _L2_MULTIPLE
    sets = min(math.ceil(multiple * l2_bytes / bytes_of(problem)), most_sets, _MAX_SETS)
    rough_seconds = max(flops_of(problem) / 600e12, bytes_of(problem) / 3e12) + 4e-6
    return sets, sets * max(round(_SAMPLE_SECONDS / rough_seconds / sets), 1)


def _rotating(problem: Problem, call: Call) -> dict[str, torch.Tensor]:
    """The tensors of which each set has its own. Integer inputs say where things are, so all the sets share them."""
    names = [argument.name for argument in with_role(signature_of(problem.spec), "input", "output")]
    return {name: call[name] for name in names if name in call and call[name].is_floating_point()}


def rotated_calls(problem: Problem, first: Call, sets: int) -> list[Call]:
    """Calls like `first` with copies of its tensors. Zeros would not do, since they draw less power."""
    others = {
        name: tensor.expand(sets - 1, *tensor.shape).clone(memory_format=torch.contiguous_format)
        for name, tensor in _rotating(problem, first).items()
    }
    return [first, *({**first, **{name: stack[index] for name, stack in others.items()}} for index in range(sets - 1))]


class Rotation:
    """One problem's calls. Every contender runs the same ones."""

    def __init__(self, problem: Problem, first: Call) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        # Under a window a set is far larger than what a call reads of it. The copies may take half of what is free.
        set_bytes = sum(tensor.nbytes for tensor in _rotating(problem, first).values())
        free_bytes, _ = torch.cuda.mem_get_info()
        self.sets, calls = rotation(problem, l2_bytes, most_sets=1 + free_bytes // 2 // set_bytes)
        self.calls = rotated_calls(problem, first, self.sets) * (calls // self.sets)

    def record(self, kernel: Kernel) -> torch.cuda.CUDAGraph:
        def sample() -> None:
            # The graph owns the workspace. It serves every call, as torch's allocator would have it in a model.
            whole = completed(kernel.signature, self.calls[0], kernel.sm_count)
            workspace = {each.name: whole[each.name] for each in with_role(kernel.signature, "workspace")}
            own_outputs: list[object] = [None] * self.sets  # Those that a peer allocates rotate too.
            for number, call in enumerate(self.calls):
                own_outputs[number % self.sets] = None
                own_outputs[number % self.sets] = kernel({**call, **workspace})

        return record(lambda: kernel(self.calls[0]), sample)


def record(warm_up: Callable[[], object], sample: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Captures `sample`. `torch.cuda.graph` would collect garbage and empty the allocator, which outlasts a trial."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        warm_up()
        stream.synchronize()
        gc.disable()  # Freeing an earlier problem's graph or library in the middle of a capture would spoil it.
        try:
            graph.capture_begin()
            sample()
            graph.capture_end()
        finally:
            gc.enable()
    graph.replay()
    torch.cuda.synchronize()
    return graph
