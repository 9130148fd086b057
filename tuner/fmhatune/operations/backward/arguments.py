"""What a backward kernel's call needs beside its tensors."""

from typing import Any

from fmhatune.launch.call import Call
from fmhatune_kernels.signature import padded_blocks


def backward_scalars(inputs: Call) -> dict[str, Any]:
    """The scalars that a backward kernel takes beside those of the forward pass."""
    sequences = len(inputs["starts_q"]) - 1 if "starts_q" in inputs else 1
    return {
        "has_dlse": int("dlse" in inputs),
        "row_blocks": padded_blocks(inputs["q"].shape[1], sequences),
        "key_blocks": padded_blocks(inputs["k"].shape[1], sequences),
    }


def settle_if_empty(call: Call) -> bool:
    """Writes the gradients of a call with no query, no key or no sequence, which needs no launch. True if it did."""
    no_sequence = "starts_q" in call and len(call["starts_q"]) == 1
    if empty := no_sequence or not (call["q"].numel() and call["k"].numel()):
        for name in ("dq", "dk", "dv", "dsinks") if "sinks" in call else ("dq", "dk", "dv"):
            call[name].zero_()
        if "sinks" in call and call["has_dlse"] and not no_sequence:  # With no key, a row's LSE is its sink.
            call["dsinks"].copy_(call["dlse"].sum((0, 2)) * call["sinks"].isfinite())
    return empty
