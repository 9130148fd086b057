"""The backward operation's side of the gate."""

from fmhatune.operations.backward.cases import hard_cases, make_call
from fmhatune.operations.backward.reference import right_answer
from fmhatune.operations.backward.tolerance import compare

__all__ = ["compare", "hard_cases", "make_call", "right_answer"]
