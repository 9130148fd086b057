"""Seeded samples of variants that leave no knob value out."""

import itertools
import random
from functools import cache
from pathlib import Path

import pytest

from fmhatune.catalog.families import families_of, family_of
from fmhatune.catalog.space import Space, generators_for
from fmhatune.records import Variant
from fmhatune_kernels.problem import DTYPES, HEAD_SIZES, Spec

FAULTY = Path(__file__).with_name("faulty_family.py")
RIVALS = Path(__file__).with_name("rival_families.py")


def covering(arch, specs, seed=0, generator="forward"):
    """Every value of every knob that is legal with any of the specs, which take turns."""
    chance, family = random.Random(seed), family_of(arch, generator)
    spaces = {spec: Space.of(family, spec) for spec in specs}
    missing = {pair for space in spaces.values() for point in space.points for pair in enumerate(point)}
    variants = []
    turns = itertools.cycle(spaces.items())
    while missing:
        spec, space = next(turns)
        shuffled = chance.sample(space.points, len(space))
        point = max(shuffled, key=lambda point: len(missing.intersection(enumerate(point))))
        if missing.intersection(enumerate(point)):
            missing.difference_update(enumerate(point))
            variants.append(Variant(arch, spec, space.config(point)))
    return variants


def slow_for_sizes_alone(variants, sizes):
    """The variants as parameters. One is `slow` if it adds only values of the `sizes` knobs to those before it."""
    seen, parameters = set(), []
    for variant in variants:
        kinds = {("spec", variant.spec), *(pair for pair in variant.config.items() if pair[0] not in sizes)}
        parameters.append(pytest.param(variant, id=name(variant), marks=[pytest.mark.slow] * (kinds <= seen)))
        seen |= kinds
    return parameters


def default(arch, hd, dtype="bf16", causal=False):
    spec = Spec(hd, dtype, causal)
    return Variant(arch, spec, family_of(arch).default(spec))


def with_extras(arch):
    """The features and odd head sizes, alone and together, some under configs far from the default."""
    sm90 = arch == "sm90"
    changes = {
        Spec(16, "bf16", True): {},
        Spec(72, "bf16", True): {"o_path": "rmem"} if sm90 else {"ctas": 2},
        Spec(64, "bf16", True, varlen=True): {},
        Spec(128, "bf16", True, window=True, softcap=True): {"ctas": 2},
        Spec(40, "fp16", False, window=True): {"schedule": "grid", "p_path": "smem", "tile_n": 64},
        Spec(152, "fp16", False, window=True, softcap=True, varlen=True): {"tile_n": 64, "rescale": "always"},
        Spec(64, "bf16", True, sinks=True): {},
        Spec(192, "bf16", True, hd_v=128): {},
        # V is the wider, and on SM90 its padded size calls for another swizzle than Q's.
        Spec(56, "fp16", False, window=True, softcap=True, sinks=True, hd_v=88): {"ctas": 2, "tile_n": 64},
        Spec(104, "bf16", True, varlen=True, sinks=True, hd_v=40): {"rescale": "lazy", "tile_n": 64},
    }
    return [Variant(arch, spec, {**family_of(arch).default(spec), **knobs}) for spec, knobs in changes.items()]


def for_a_cache(arch):
    """The default of each family that can read the cache of the small Llamas in the tests of Transformers."""
    spec = Spec(64, "bf16", True, cache=True)
    families = [family_of(arch, generator) for generator in generators_for(families_of(arch), spec)]
    return [Variant(arch, spec, family.default(spec)) for family in families]


@cache
def gpu_sample(arch):
    """Each usual spec's default, then the extras, then every knob value at every usual head size."""
    specs = list(itertools.product(HEAD_SIZES, DTYPES, (False, True)))
    variants = [default(arch, *spec) for spec in specs] + with_extras(arch)
    for hd in HEAD_SIZES:
        variants += covering(arch, [Spec(hd, "bf16", True), Spec(hd, "fp16", False)], seed=hd)
    return variants


def name(variant):
    spec = variant.spec
    return "-".join([*str(spec).replace(" ", "_").split(",_"), *map(str, variant.config.values())])
