"""The knobs of the Hopper generator."""

from dataclasses import dataclass

from fmhatune_kernels.family import Knob

# Consumer warpgroups, and whether they take turns at the tensor cores.
LAYOUTS = {
    "1wg": (1, False),
    "2wg": (2, False),
    "2wg_pingpong": (2, True),
    "3wg": (3, False),
    "3wg_pingpong": (3, True),
}

KNOBS = (
    Knob("tile_m", (64, 128, 192, 256), "Query rows per thread block"),
    Knob("tile_n", tuple(range(32, 257, 16)), "Keys per step"),
    Knob("p_path", ("rmem", "smem"), "Where the second product reads P"),
    Knob("kv_stages", (2, 3, 4), "Depth of the K and V pipelines"),
    Knob("thread_layout", tuple(LAYOUTS), "Consumer warpgroups, and whether they take turns"),
    Knob("overlap", (False, True), "Run a block's softmax during the block before's second product"),
    Knob("schedule", ("grid", "persistent"), "One tile a thread block, or one thread block an SM"),
    Knob("q_path", ("smem", "rmem"), "Where the first product reads Q"),
    Knob("o_path", ("smem", "rmem"), "Store O through shared memory and TMA, or straight from registers"),
    Knob(
        "rescale",
        ("always", "lazy", "speculative"),
        "Rescale O at every step; when a maximum has grown 256-fold; or find no maximum until a weight is too large",
    ),
    Knob("ctas", (1, 2), "Thread blocks per cluster. Each of a pair loads half of K and V for both"),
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
