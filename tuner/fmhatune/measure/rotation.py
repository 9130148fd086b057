"""The calls that make up one sample, recorded as a CUDA graph. They rotate through more tensors than the L2 holds."""

import math
from collections.abc import Callable

import torch

from fmhatune.launch.call import Call, Kernel, completed
from fmhatune.operations import bytes_of, flops_of
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import signature_of, with_role

_SAMPLE_SECONDS = 4e-3
_MAX_SETS = 1024
_L2_MULTIPLE = 3


def rotation(problem: Problem, l2_bytes: int) -> tuple[int, int]:
    """The sets of tensors that a sample goes through, so that each has left the L2 by its next use, and its calls."""
    sets = min(math.ceil(_L2_MULTIPLE * l2_bytes / bytes_of(problem)), _MAX_SETS)
    rough_seconds = max(flops_of(problem) / 600e12, bytes_of(problem) / 3e12) + 4e-6
    return sets, sets * max(round(_SAMPLE_SECONDS / rough_seconds / sets), 1)


def rotated_calls(problem: Problem, first: Call, sets: int) -> list[Call]:
    """Calls like `first` with copies of its tensors. Zeros would not do, since they draw less power.

    Integer inputs, such as a packed batch's starts, say where things are, so all the calls share them.
    """
    names = [argument.name for argument in with_role(signature_of(problem.spec), "input", "output")]
    others = {
        name: first[name].expand(sets - 1, *first[name].shape).clone(memory_format=torch.contiguous_format)
        for name in names
        if name in first and first[name].is_floating_point()
    }
    return [first, *({**first, **{name: stack[index] for name, stack in others.items()}} for index in range(sets - 1))]


class Rotation:
    """One problem's calls. Every contender runs the same ones."""

    def __init__(self, problem: Problem, first: Call) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        self.sets, calls = rotation(problem, l2_bytes)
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
        graph.capture_begin()
        sample()
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    return graph
