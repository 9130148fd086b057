"""Variants of the backward kernels: a few that reach every path, and more that leave no knob value out."""

from dataclasses import replace
from functools import cache

from fmhatune.catalog.families import family_of
from fmhatune.records import Variant
from fmhatune_kernels.problem import HEAD_SIZES, Spec
from support.samples import covering


def backward(hd, dtype="bf16", causal=True, knobs=(), arch="sm90", **features):
    spec = Spec(hd, dtype, causal, backward=True, **features)
    return Variant(arch, spec, {**family_of(arch, "backward").default(spec), **dict(knobs)})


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
BLACKWELL_FEW = [
    backward(64, arch="sm100"),
    backward(104, "fp16", False, arch="sm100", varlen=True, window=True, sinks=True),
]
_ONE_WARPGROUP = {"thread_layout": "1wg", "dq_path": "red", "p_path": "smem", "mma_order": "assumed", **_BY_HEAD}
_TRANSPOSED = {"tile_m": 64, "dq_transposed": True, "ds_path": "tmem"}
BLACKWELL_OTHER_PATHS = [
    backward(128, causal=False, arch="sm100", softcap=True, deterministic=True),
    backward(88, "fp16", False, _ONE_WARPGROUP | _TRANSPOSED, "sm100", hd_v=40),
    backward(256, arch="sm100"),
    backward(128, arch="sm103"),
]


def paths(arch):
    """The variants that between them reach every path of an architecture's kernels."""
    if arch == "sm90":
        return FEW + OTHER_PATHS
    return [replace(each, arch=arch) for each in BLACKWELL_FEW + BLACKWELL_OTHER_PATHS]


@cache
def more(arch):
    """The other usual defaults, features with each way to dQ, and then every knob value."""
    defaults = [backward(hd, causal=causal, arch=arch) for hd in HEAD_SIZES for causal in (False, True)]
    everything = {"arch": arch, "window": True, "softcap": True, "varlen": True, "sinks": True}
    features = [
        backward(192, arch=arch, hd_v=128),
        backward(128, "fp16", knobs={"schedule": "persistent"}, **everything),
        backward(72, "fp16", False, deterministic=True, **everything),
    ]
    specs = [Spec(128, "fp16", True, backward=True), Spec(24, "bf16", False, window=True, backward=True)]
    others = [each for each in defaults if each not in paths(arch)]
    return others + features + covering(arch, specs, generator="backward")
