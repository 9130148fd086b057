"""Holds an output against the reference. `allclose` will not do: at 32,768 keys it accepts an output of zeros."""

import math
from collections.abc import Mapping

import torch

from fmhatune.operations.forward.reference import Reference
from fmhatune.records import Verdict

# How many times a plain kernel's error is allowed. A single row's error scatters more than the tensor's.
TENSOR_MARGIN = 2.0
ROW_MARGIN = 3.0
LSE_ABSOLUTE, LSE_RELATIVE = 1e-3, 4e-6


def _first(mask: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(i) for i in torch.unravel_index(mask.flatten().to(torch.uint8).argmax(), mask.shape))


def _where(mask: torch.Tensor) -> str:
    batch, row, head = _first(mask)
    return f"{int(mask.sum())} of {mask.numel()} rows, first at batch {batch}, row {row}, head {head}"


def compare_rows(name: str, output: torch.Tensor, exact: torch.Tensor, plain_error: torch.Tensor) -> Verdict:
    """Holds a (batch, seq, heads, hd) output to a plain kernel's error, over the whole tensor and in each row."""
    roundoff = torch.finfo(output.dtype).eps / 2
    errors, sizes = (output - exact).norm(dim=-1), exact.norm(dim=-1)
    error, size, plain = (float(rows.double().norm()) for rows in (errors, sizes, plain_error))
    if not math.isfinite(error):
        return Verdict("wrong", None, f"{name} is unwritten or not finite in {_where(~errors.isfinite())}")
    relative = error / size if size else error
    if error > (limit := max(TENSOR_MARGIN * plain, roundoff * size)):
        allowed = limit / (size or 1)
        return Verdict("wrong", relative, f"{name} has a relative error of {relative:.2g}, over {allowed:.2g}")
    if (off := errors > ROW_MARGIN * torch.maximum(plain_error, roundoff * sizes)).any():
        return Verdict("wrong", relative, f"{name} is off in {_where(off)}")
    return Verdict("ok", relative)


def compare(outputs: Mapping[str, torch.Tensor], right_answer: Reference) -> Verdict:
    verdict = compare_rows("O", outputs["o"], right_answer.o, right_answer.plain_error)
    if verdict.status != "ok" or "lse" not in outputs:
        return verdict
    lse = outputs["lse"].to(right_answer.lse.dtype)
    close = torch.isclose(lse, right_answer.lse, rtol=LSE_RELATIVE, atol=LSE_ABSOLUTE)
    if close.all():
        return verdict
    return Verdict("wrong", verdict.rel_error, f"LSE is off in {_where(~close.transpose(1, 2))}")
