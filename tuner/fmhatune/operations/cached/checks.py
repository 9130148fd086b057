"""The gate's side of the forward pass over a cache."""

from fmhatune.operations.cached.cases import hard_cases, make_call
from fmhatune.operations.cached.reference import compare, right_answer

__all__ = ["compare", "hard_cases", "make_call", "right_answer"]
