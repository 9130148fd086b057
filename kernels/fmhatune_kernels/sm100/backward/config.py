"""The knobs of the Blackwell backward generator."""

from dataclasses import dataclass

from fmhatune_kernels.family import GENERATOR, Knob

LAYOUTS = {"1wg": 1, "2wg": 2}  # the number of softmax warpgroups
_TILES = (64, 96, 128)
_IN_ORDER = (
    "overwrites P and dS with a GEMM that is issued straight after the one that reads them. The PTX manual does not"
    " promise their order, though FlashAttention-4 relies on it. mma_order=awaited does not"
)

KNOBS = (
    Knob(GENERATOR, ("backward",), "The family"),
    Knob("tile_m", _TILES, "Queries of a step, in a pass over keys"),
    Knob("thread_layout", tuple(LAYOUTS), "Softmax warpgroups, which share the columns of S and dP"),
    Knob("stages", (2, 3, 4), "Stages of the streamed tiles' pipelines"),
    Knob("dq_path", ("tma", "red", "pass"), "Add up dQ by TMA, or by atomics from registers, or in a pass of its own"),
    Knob("dq_transposed", (False, True), "Compute dQ as K' dS', which frees tile_m from being 128"),
    Knob("dq_tile_n", (0, *_TILES), "Keys of a step in dQ's own pass. 0 if it has none"),
    Knob("dv_pass", (False, True), "Compute dV in a pass of its own, where it does not fit tensor memory beside dK"),
    Knob("p_path", ("tmem", "smem"), "Whether the dV GEMM reads P from tensor memory or from shared memory"),
    Knob("ds_path", ("tmem", "smem"), "Whether the dK GEMM reads dS from tensor memory or from shared memory"),
    Knob(
        "mma_order",
        ("awaited", "assumed"),
        "Whether a GEMM that overwrites P or dS waits for the one that reads them",
        caveats=(("assumed", _IN_ORDER),),
    ),
    Knob("schedule", ("grid", "persistent"), "One work tile for each CTA, or persistent CTAs that take many"),
    Knob("heads", ("group", "one"), "Whether a work tile of keys meets all its query heads, or one"),
)


@dataclass(frozen=True)
class Config:
    generator: str
    tile_m: int
    thread_layout: str
    stages: int
    dq_path: str
    dq_transposed: bool
    dq_tile_n: int
    dv_pass: bool
    p_path: str
    ds_path: str
    mma_order: str
    schedule: str
    heads: str
