"""Holds each gradient against the reference, by the same rule as the forward pass's O."""

from collections.abc import Mapping

import torch

from fmhatune.operations.backward.reference import Gradient
from fmhatune.operations.forward.tolerance import ROW_MARGIN, compare_rows
from fmhatune.records import Verdict

_NAMES = {"dq": "dQ", "dk": "dK", "dv": "dV"}


def compare(outputs: Mapping[str, torch.Tensor], right_answer: Mapping[str, Gradient]) -> Verdict:
    """The first failure, or else the verdict on the gradient with the largest error."""
    verdicts = [compare_rows(shown, outputs[name], *right_answer[name]) for name, shown in _NAMES.items()]
    if failures := [verdict for verdict in verdicts if verdict.status != "ok"]:
        return failures[0]
    worst = max(verdicts, key=lambda verdict: verdict.rel_error or 0.0)
    if "dsinks" in right_answer:
        exact, plain_error = right_answer["dsinks"]
        close = (outputs["dsinks"] - exact).abs() <= ROW_MARGIN * plain_error
        if not close.all():
            return Verdict("wrong", worst.rel_error, f"the sinks' gradient is off in {int((~close).sum())} heads")
    return worst
