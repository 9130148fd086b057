"""The backward pass: the gradients of Q, K, V and the sinks, from those of O and the LSE.

With P = exp(S - LSE), and D each row's dO . O less the gradient of its LSE:

    dV = P' dO        dP = dO V'        dS = P (dP - D)        dQ = scale dS K        dK = scale dS' Q

A soft cap multiplies dS by the slope of its tanh. A backward problem with `lse` has a gradient for the LSE.
"""

from fmhatune.operations.operation import Checks, Operation
from fmhatune_kernels.problem import Problem


def _checks() -> Checks:
    from fmhatune.operations.backward import checks

    return checks


def _flops(problem: Problem) -> int:
    """Five GEMMs where the forward pass has two: S, dQ and dK at the head size of Q, and dP and dV at that of V."""
    hd, hd_v = problem.hd, problem.spec.head_size_v
    return problem.flops // (hd + hd_v) * (3 * hd + 2 * hd_v)


BACKWARD = Operation(
    name="backward",
    flops=_flops,
    bytes=lambda problem: 2 * problem.tensor_bytes,  # Q, K, V and O, and the gradient of each
    checks=_checks,
    same_bits=lambda spec: spec.deterministic,
)
