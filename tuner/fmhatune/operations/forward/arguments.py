"""Checks the arguments of an attention call, and turns them into a problem and a kernel's call."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from fmhatune.launch.call import Call
from fmhatune_kernels.declaration import MAX_LENGTH, checked_flag
from fmhatune_kernels.problem import Problem

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_NOT_YET = {
    "dropout": "dropout",
    "dropout_p": "dropout",
    "attn_mask": "an arbitrary mask",
    "mask": "an arbitrary mask",
    "alibi_slopes": "a bias",
    "block_table": "paged KV",
    "page_table": "paged KV",
}


class Options(NamedTuple):
    """A call's arguments that are not tensors.

    `packing` is a packed batch's count of sequences, and its longest queries and keys.
    """

    causal: bool = False
    scale: float | None = None
    window: Sequence[int] | None = None
    softcap: float | None = None
    lse: bool = False
    packing: tuple[int, int, int] | None = None


def refuse(others: dict[str, Any]) -> None:
    """Raises for a keyword that we lack. Other libraries' keywords pass if they ask for nothing."""
    for name, value in others.items():
        if name not in _NOT_YET:
            raise ValueError(f"there is no argument {name!r}")
        if value is not None and not (isinstance(value, Real) and value == 0):
            advice = " here: call attention_with_kvcache" if name.endswith("_table") else ""
            raise ValueError(f"{_NOT_YET[name]} is not supported ({name}){advice}")


def require_tensors(q: Any, k: Any, v: Any, packed: bool = False) -> None:
    tensors = isinstance(q, torch.Tensor) and isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)
    if not (tensors and q.ndim == k.ndim == v.ndim == 4 - packed):
        raise ValueError(f"q, k and v must be tensors of ({'total' if packed else 'batch, seq'}, heads, hd)")


def packing_of(q: torch.Tensor, starts_q: Any, starts_k: Any, max_q: Any, max_k: Any) -> tuple[int, int, int]:
    """Checks a packed batch's arguments, and gives `Options.packing`."""
    for starts in (starts_q, starts_k):
        if not (isinstance(starts, torch.Tensor) and starts.dtype in (torch.int32, torch.int64) and starts.ndim == 1):
            raise ValueError("cu_seqlens_q and cu_seqlens_k must be int32 tensors of (sequences + 1,)")
    if not (starts_q.shape == starts_k.shape and starts_q.shape[0] and starts_q.device == starts_k.device == q.device):
        raise ValueError("cu_seqlens_q and cu_seqlens_k must be of one length, and on the device of q")
    whole = all(isinstance(longest, int | torch.SymInt | Integral) for longest in (max_q, max_k))
    if not (whole and max_q >= 0 and max_k >= 0):
        raise ValueError("max_seqlen_q and max_seqlen_k must be ints of 0 or more")
    return starts_q.shape[0] - 1, max_q, max_k


def checked_sinks(sinks: Any, q: torch.Tensor) -> torch.Tensor:
    """The sinks as a kernel takes them, in float32. A model may keep them in any float type."""
    heads = q.shape[-2]
    if not (isinstance(sinks, torch.Tensor) and sinks.is_floating_point() and sinks.shape == (heads,)):
        raise ValueError(f"sinks must be a float tensor of ({heads},), with a logit for each head of q")
    if sinks.device != q.device:
        raise ValueError(f"sinks must be on the device of q, {q.device}, and not on {sinks.device}")
    return sinks.float().contiguous()


def require_out(out: Any, q: torch.Tensor, v: torch.Tensor) -> None:
    shape = (*q.shape[:-1], v.shape[-1])
    if not (isinstance(out, torch.Tensor) and (out.shape, out.dtype, out.device) == (shape, q.dtype, q.device)):
        raise ValueError(f"out must be a tensor of {shape}, with the type and the device of q")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out cannot be a tensor that needs gradients")


def count_prompts(sequences: int, total: int, longest: int) -> int:
    """How many sequences of a packed batch have `longest` queries, if the others have one and they make up `total`."""
    return min(max(math.ceil((total - sequences) / max(longest - 1, 1)), 0), sequences)


def checked_scale(scale: Any) -> float | None:
    if scale is None:
        return None
    if not (isinstance(scale, int | float | Real) and 1e-30 < float(scale) < 1e30):
        raise ValueError(f"scale must be a finite number over 0, not {scale!r}")
    return float(scale)


def head_fields(inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The fields of a problem that its tensors settle, whatever their lengths."""
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    sizes = {"hd": q.shape[3], "heads": q.shape[2], "kv_heads": k.shape[2], "hd_v": v.shape[3]}
    return {**sizes, "sinks": "sinks" in inputs}


def problem_of(inputs: Mapping[str, torch.Tensor], options: Options) -> Problem:
    """The problem of a call. A packed batch comes as a batch of 1.

    A size of 0 counts as 1, so that all the rest is still checked.
    """
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    if q.dtype not in DTYPE_NAMES or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must be all bfloat16 or all float16, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}")
    (batch, seq, _, hd), (_, seq_k, kv_heads, _) = q.shape, k.shape
    if not (k.shape == (batch, seq_k, kv_heads, hd) and v.shape[:3] == k.shape[:3]):
        raise ValueError(f"the shapes do not agree: q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}")
    causal = checked_flag("causal", options.causal)
    checked_scale(options.scale)
    decodes = None
    if options.packing:
        # These only choose a config, so they are held to what the tensors allow.
        batch, max_q, max_k = options.packing
        seq, seq_k = min(seq, max_q), min(seq_k, max_k)
        prompts = count_prompts(batch, q.shape[1], seq)
        if k.shape[1] >= 2 * q.shape[1] and prompts < batch <= MAX_LENGTH // max(seq, seq_k, 2**13):
            decodes = batch - prompts
        else:
            batch = min(batch, math.ceil(2 * q.shape[1] / max(seq, seq_k, 1)), 2**16)
    window: Any = options.window
    return Problem(
        **head_fields(inputs),
        seq=max(seq, 1),
        seq_k=max(seq_k, 1),
        batch=max(batch, 1),
        dtype=DTYPE_NAMES[q.dtype],
        causal=causal,
        lse=bool(options.lse),
        window=window,
        softcap=options.softcap,
        varlen=bool(options.packing),
        decodes=decodes,
    )


def scalars_of(problem: Problem, scale: float | None) -> dict[str, Any]:
    """The scalars of a forward kernel's call. A kernel takes those that its signature names."""
    left, right = problem.reach
    return {
        "scale": float(scale or problem.hd**-0.5),
        "store_lse": int(problem.lse),
        "left": left,
        "right": right,
        "softcap": problem.softcap or 1.0,
        **({"packed": 1} if problem.spec.varlen else {}),  # With a cache, the call's own arguments say so.
    }


def settle_if_empty(call: Call) -> bool:
    """Writes the outputs of a call with no query, no key or no sequence, which needs no launch. True if it did."""
    no_sequence = (call.get("packed") or call.get("starts_k") is not None) and len(call["starts_q"]) == 1
    no_page = call.get("paged") and not call["page_table"].numel()
    if empty := no_sequence or no_page or not (call["q"].numel() and call["k"].numel()):
        call["o"].zero_()
        call["lse"].fill_(-math.inf)
        if "sinks" in call and call["store_lse"]:
            call["lse"].copy_(call["sinks"][:, None])
    return bool(empty)
