"""The forward operation's side of the gate."""

from fmhatune.operations.forward.cases import hard_cases, make_call
from fmhatune.operations.forward.reference import right_answer
from fmhatune.operations.forward.tolerance import compare

__all__ = ["compare", "hard_cases", "make_call", "right_answer"]
