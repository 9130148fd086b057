"""Variants of the Hopper backward kernels: a few that reach every path, and more that leave no knob value out."""

from functools import cache

from fmhatune.catalog.families import family_of
from fmhatune.records import Variant
from fmhatune_kernels.problem import HEAD_SIZES, Spec
from support.samples import covering


def backward(hd, dtype="bf16", causal=True, knobs=(), **features):
    spec = Spec(hd, dtype, causal, backward=True, **features)
    return Variant("sm90", spec, {**family_of("sm90", "backward").default(spec), **dict(knobs)})


_BY_HEAD = {"heads": "one"}
_THROUGH_SMEM = {"thread_layout": "2wg", "dq_path": "tma", "tile_m": 64, "p_path": "smem", "ds_path": "smem"}

# The tests of autograd compile these as well.
FEW = [
    backward(64),
    backward(64, varlen=True, knobs=_BY_HEAD),
    backward(64, deterministic=True, sinks=True, knobs=_BY_HEAD),
]
OTHER_PATHS = [
    backward(128, causal=False),
    backward(40, "fp16", False, _THROUGH_SMEM, window=True, softcap=True, hd_v=88),
    backward(256),
]


@cache
def more():
    """The other usual defaults, features with each way to dQ, and then every knob value."""
    defaults = [backward(hd, causal=causal) for hd in HEAD_SIZES for causal in (False, True)]
    everything = {"window": True, "softcap": True, "varlen": True, "sinks": True}
    features = [
        backward(192, hd_v=128),
        backward(128, "fp16", knobs={"schedule": "persistent"}, **everything),
        backward(72, "fp16", False, deterministic=True, **everything),
    ]
    specs = [Spec(128, "fp16", True, backward=True), Spec(24, "bf16", False, window=True, backward=True)]
    return (
        [each for each in defaults if each not in FEW + OTHER_PATHS]
        + features
        + covering("sm90", specs, generator="backward")
    )
