"""The knobs of the Hopper backward generator."""

from dataclasses import dataclass

from fmhatune_kernels.family import GENERATOR, Knob

# The number of consumer warpgroups, and whether they issue their GEMMs in ping-pong.
LAYOUTS = {"2wg": (2, False), "2wg_pingpong": (2, True), "3wg": (3, False)}
_TILES = tuple(range(32, 129, 16))

KNOBS = (
    Knob(GENERATOR, ("backward",), "The family"),
    Knob("tile_m", _TILES, "Queries of a step, in a pass over keys"),
    Knob("thread_layout", tuple(LAYOUTS), "Consumer warpgroups, with 64 keys each, and whether they run in ping-pong"),
    Knob("stages", (2, 3, 4), "Stages of the streamed tiles' pipelines"),
    Knob(
        "dq_path",
        ("tma", "tma_late", "red", "pass"),
        "Add up dQ by TMA, in the ping-pong slot or after it, or by atomics from registers, or in a pass of its own",
    ),
    Knob("dq_transposed", (False, True), "Compute dQ as K' dS', which frees tile_m from being a multiple of 64"),
    Knob("dq_tile_n", (0, *_TILES), "Keys of a step in dQ's own pass. 0 if it has none"),
    Knob("dv_pass", (False, True), "Compute dV in a pass of its own, where it does not fit the registers beside dK"),
    Knob("p_path", ("rmem", "smem"), "Whether the dV GEMM reads P from registers or from shared memory"),
    Knob("ds_path", ("rmem", "smem"), "Whether the dK GEMM reads dS from registers or from shared memory"),
    Knob("schedule", ("grid", "persistent"), "One work tile for each CTA, or persistent CTAs that take many"),
    Knob(
        "heads", ("group", "one"), "Whether a work tile of keys meets all its query heads, or one. A kernel sums those"
    ),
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
    schedule: str
    heads: str
