"""The forward pass: O = softmax(scale Q K') V, and each row's log-sum-exp."""

from fmhatune.operations.operation import Checks, Operation


def _checks() -> Checks:
    from fmhatune.operations.forward import checks

    return checks


FORWARD = Operation(
    name="forward",
    flops=lambda problem: problem.flops,
    bytes=lambda problem: problem.tensor_bytes,
    checks=_checks,
)
