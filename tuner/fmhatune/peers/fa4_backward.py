"""flash-attn-4's backward pass, as `fa4_build` traces it."""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from fmhatune.peers.fa4_build import Fa4Spec

Shapes = dict[str, tuple[tuple[int, ...], Any]]


def with_outputs(spec: "Fa4Spec", inputs: Shapes) -> Shapes:
    """The shapes of the forward pass's inputs, with those of its outputs and their gradients."""
    (*batch, rows, heads, _), dtype = inputs["q"]
    o, lse = ((*batch, rows, heads, spec.hd_v or spec.hd), dtype), ((*batch, heads, rows), torch.float32)
    return {**inputs, "o": o, "do": o, "lse": lse, **({"dlse": lse} if spec.lse else {})}


def call(spec: "Fa4Spec", interface: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Makes the call that the package's autograd function makes. It offers no public one for this pass alone."""
    left, right = (None if side < 0 else side for side in spec.window or (-1, -1))
    longest = {"max_seqlen_q": spec.seq, "max_seqlen_k": spec.seq_k} if spec.packed_q else {}
    gradients = interface._flash_attn_bwd(
        *(inputs[name] for name in ("q", "k", "v", "o", "do", "lse", "scale")),
        causal=spec.causal,
        softcap=spec.softcap or 0.0,
        window_size_left=left,
        window_size_right=right,
        cu_seqlens_q=inputs.get("starts_q"),
        cu_seqlens_k=inputs.get("starts_k"),
        deterministic=spec.deterministic,
        dlse=inputs.get("dlse"),
        learnable_sink=inputs.get("sinks"),
        **longest,
    )
    return dict(zip(("dq", "dk", "dv", "dsinks"), gradients, strict=False))
