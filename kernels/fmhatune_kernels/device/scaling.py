"""From the QK GEMM's scores to exponents of 2, with or without a soft cap."""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, cute

from fmhatune_kernels.device.signature import Given
from fmhatune_kernels.problem import Spec

LOG2_E = math.log2(math.e)
# While x squared is below this, two terms of the series give tanh x to float32's precision.
_SERIES_LIMIT = 2.0**-10


class Scaling(NamedTuple):
    """The factors on a score. Its exponent is `score * scale_log2`, or `tanh(score * tanh_scale) * scale_log2`."""

    scale_log2: Float32
    tanh_scale: Any  # None in a kernel with no soft cap

    def apply_softcap(self, scores: cute.Tensor) -> None:
        """Replaces each score by its tanh, if there is a cap. Call it before masking: it would make -inf finite."""
        if self.tanh_scale is not None:
            for index in range(cute.size(scores)):
                scores[index] = tanh(scores[index] * self.tanh_scale)


def scaling_of(spec: Spec, given: Given) -> Scaling:
    if spec.softcap:
        return Scaling(given.softcap * LOG2_E, given.scale / given.softcap)
    return Scaling(given.scale * LOG2_E, None)


def tanh(x: Float32) -> Float32:
    """An accurate tanh. The hardware's is good to 11 bits, an error that a cap of 50 would turn into 2% of P."""
    square = x * x
    large = 1.0 - 2.0 * cute.arch.rcp_approx(cute.math.exp2(x * (2 * LOG2_E), fastmath=True) + 1.0)
    return Float32(cutlass.select_(square < _SERIES_LIMIT, x * (1.0 - square * (1 / 3)), large))
