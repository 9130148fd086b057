"""The operations that kernels perform. Everything else in the tuner reaches one through `operation_of`."""

from fmhatune.operations.backward import BACKWARD
from fmhatune.operations.cached import CACHED
from fmhatune.operations.forward import FORWARD
from fmhatune.operations.operation import Operation
from fmhatune_kernels.problem import Problem, Spec

_OPERATIONS = {operation.name: operation for operation in (FORWARD, BACKWARD)}


def operation_of(spec: Spec) -> Operation:
    return CACHED if spec.cache else _OPERATIONS[spec.operation]


def flops_of(problem: Problem) -> int:
    return operation_of(problem.spec).flops(problem)


def bytes_of(problem: Problem) -> int:
    return operation_of(problem.spec).bytes(problem)
