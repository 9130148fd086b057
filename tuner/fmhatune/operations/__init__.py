"""The operations that kernels perform. Everything else in the tuner reaches one through `operation_of`."""

from dataclasses import replace

from fmhatune.operations.backward import BACKWARD
from fmhatune.operations.cached import CACHED
from fmhatune.operations.forward import FORWARD
from fmhatune.operations.operation import Case, Operation
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import Signature, takes_cache

_OPERATIONS = {operation.name: operation for operation in (FORWARD, BACKWARD)}

# FLOPs a byte. An H100's matrix rate over its read bandwidth is about 220, and a B200's is much the same.
_RIDGE = 200


def operation_of(spec: Spec) -> Operation:
    return CACHED if spec.cache else _OPERATIONS[spec.operation]


def further_cases(spec: Spec, signature: Signature) -> list[Case]:
    """The hard cases of calls that are not the spec's, and that a kernel with this signature may be given."""
    if spec.cache or spec.varlen or not takes_cache(signature):
        return []
    return CACHED.checks().hard_cases(replace(spec, cache=True))


def flops_of(problem: Problem) -> int:
    return operation_of(problem.spec).flops(problem)


def bytes_of(problem: Problem) -> int:
    return operation_of(problem.spec).bytes(problem)


def is_memory_bound(problem: Problem) -> bool:
    """Whether moving the problem's bytes takes a card longer than its GEMMs do."""
    return flops_of(problem) < _RIDGE * bytes_of(problem)
