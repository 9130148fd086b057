"""The knobs of the Hopper generator."""

from dataclasses import dataclass

from fmhatune_kernels.family import Knob

# The number of consumer warpgroups, and whether they issue their GEMMs in ping-pong.
LAYOUTS = {
    "1wg": (1, False),
    "2wg": (2, False),
    "2wg_pingpong": (2, True),
    "3wg": (3, False),
    "3wg_pingpong": (3, True),
}

KNOBS = (
    Knob("tile_m", (64, 128, 192, 256), "Query rows of a CTA"),
    Knob("tile_n", tuple(range(32, 257, 16)), "Keys of a KV tile"),
    Knob("p_path", ("rmem", "smem"), "Whether the PV GEMM reads P from registers or from shared memory"),
    Knob("kv_stages", (2, 3, 4), "Stages of the K pipeline, and of the V pipeline"),
    Knob("thread_layout", tuple(LAYOUTS), "Consumer warpgroups, and whether they issue their GEMMs in ping-pong"),
    Knob("overlap", (False, True), "Run a KV tile's softmax during the previous KV tile's PV GEMM"),
    Knob("schedule", ("grid", "persistent"), "One work tile for each CTA, or persistent CTAs that take many"),
    Knob("q_path", ("smem", "rmem"), "Whether the QK GEMM reads Q from shared memory or from registers"),
    Knob(
        "o_path",
        ("smem", "rmem", "staged"),
        "Store O by TMA from its Q's buffer; straight from registers; or by TMA from a buffer that two consumers share",
    ),
    Knob(
        "rescale",
        ("always", "lazy", "speculative"),
        "Rescale O at every step; only when P would pass 256; or skip the row maximum until P would overflow",
    ),
    Knob("ctas", (1, 2), "CTAs of a cluster. Each of a pair loads half of K and V, and multicasts it"),
)


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    p_path: str
    kv_stages: int
    thread_layout: str
    overlap: bool
    schedule: str
    q_path: str
    o_path: str
    rescale: str
    ctas: int
