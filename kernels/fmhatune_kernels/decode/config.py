"""The decode generator's knobs."""

from typing import NamedTuple

from fmhatune_kernels.family import GENERATOR, Knob

NAME = "decode"

KNOBS = (
    Knob(GENERATOR, (NAME,), "The generator for few queries, whose speed is that of memory."),
    Knob("tile_m", (8, 16, 32, 64, 128), "Rows of a work tile. Each is one query of one head of a KV head's group."),
    Knob("tile_n", (32, 64, 128, 256), "Keys in a KV tile."),
    Knob("stages", (2, 3, 4, 6, 8), "KV tiles that a CTA holds in shared memory or has on their way."),
    Knob("warps", (4, 8), "Warps that compute. Each takes up to 16 rows, and those with the same rows share the keys."),
    Knob("swap", (False, True), "Put K and V on the MMA's 16-row side, so that 8 rows waste nothing."),
    Knob("ctas_per_sm", (1, 2), "CTAs that share an SM. The keys are dealt evenly to all of them."),
    Knob("split_keys", (128, 512, 2048), "The fewest keys that a CTA is dealt, which limits the splits.", fine=True),
    Knob(
        "combine", ("launch", "last"), "Who combines the splits: a second launch, or the CTA that ends last.", fine=True
    ),
    Knob("loaders", (2, 4, 8), "Warps that look pages up and copy K and V.", fine=True),
    Knob("pdl", (False, True), "Let each launch start while the one before it ends.", fine=True),
)


class Config(NamedTuple):
    generator: str
    tile_m: int
    tile_n: int
    stages: int
    warps: int
    swap: bool
    ctas_per_sm: int
    split_keys: int
    combine: str
    loaders: int
    pdl: bool
