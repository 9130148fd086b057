"""Seeded samples of variants that leave no knob value out."""

import itertools
import random
from functools import cache
from pathlib import Path

from fmhatune.families import family_of
from fmhatune.records import Variant
from fmhatune.space import Space
from fmhatune_kernels.problem import DTYPES, HEAD_SIZES, Spec

FAULTY = Path(__file__).with_name("faulty_family.py")


def covering(arch, specs, seed=0):
    """Every value of every knob that is legal with any of the specs, which take turns."""
    chance, family = random.Random(seed), family_of(arch)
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


def default(arch, hd, dtype="bf16", causal=False):
    spec = Spec(hd, dtype, causal)
    return Variant(arch, spec, family_of(arch).default(spec))


@cache
def gpu_sample(arch):
    """Each spec's default, then every knob value at every head size."""
    specs = list(itertools.product(HEAD_SIZES, DTYPES, (False, True)))
    variants = [default(arch, *spec) for spec in specs]
    for hd in HEAD_SIZES:
        variants += covering(arch, [Spec(hd, "bf16", True), Spec(hd, "fp16", False)], seed=hd)
    return variants


def name(variant):
    spec = variant.spec
    return "-".join(map(str, [spec.hd, spec.dtype, "causal" if spec.causal else "full", *variant.config.values()]))
