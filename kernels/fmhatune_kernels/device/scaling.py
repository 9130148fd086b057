"""From the products of queries and keys to exponents of 2, with or without a soft cap."""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, cute

from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.problem import Spec

LOG2_E = math.log2(math.e)
_SMALL = 2.0**-10  # of x squared, below which two terms of the series give tanh x to float32's precision


class Scaling(NamedTuple):
    """A score, once capped, times `to_log2` is the exponent. `to_tanh` is None with no cap."""

    to_log2: Float32
    to_tanh: Any

    def cap(self, scores: cute.Tensor) -> None:
        """In place, and before the mask, whose -inf it would make finite."""
        if self.to_tanh is not None:
            for at in range(cute.size(scores)):
                scores[at] = _tanh(scores[at] * self.to_tanh)


def scaling_of(spec: Spec, given: Given) -> Scaling:
    if spec.softcap:
        return Scaling(given.softcap * LOG2_E, given.scale / given.softcap)
    return Scaling(given.scale * LOG2_E, None)


def _tanh(x: Float32) -> Float32:
    """The hardware's own is good to 11 bits, an error that a cap of 50 would turn into 2% of a weight."""
    square = x * x
    large = 1.0 - 2.0 * cute.arch.rcp_approx(cute.math.exp2(x * (2 * LOG2_E), fastmath=True) + 1.0)
    return Float32(cutlass.select_(square < _SMALL, x * (1.0 - square * (1 / 3)), large))
