"""The scalars of a backward kernel's call."""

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
