"""The knobs of the Blackwell generator."""

from dataclasses import dataclass

from fmhatune_kernels.family import Knob

# Softmax warpgroups, and whether one more warpgroup corrects O and writes it out.
LAYOUTS = {
    "1wg": (1, False),
    "1wg_correction": (1, True),
    "2wg": (2, False),
    "2wg_correction": (2, True),
}

KNOBS = (
    Knob("tile_m", (128, 256), "Query rows per thread block: one tile, or two in ping-pong"),
    Knob("tile_n", (64, 96, 128, 160, 192, 256), "Keys per step"),
    Knob("p_path", ("tmem", "smem"), "Where the second product reads P"),
    Knob("kv_stages", (2, 3, 4, 5, 6), "Depth of the K and V pipelines"),
    Knob("s_buffers", (1, 2), "Buffers for S, for each tile"),
    Knob("p_buffers", (1, 2), "Buffers for P, for each tile. Where tensor memory is short they lie inside those of S"),
    Knob("thread_layout", tuple(LAYOUTS), "Softmax warpgroups, and whether correction has a warpgroup of its own"),
    Knob("softmax_registers", (176, 192, 208), "Registers of a softmax thread. The other roles share the rest"),
    Knob("poly_percent", (0, 12, 18, 30), "Share of the exponentials that a polynomial computes on the FMA units"),
    Knob("rescale", ("always", "lazy"), "Rescale O at every step, or only when a maximum has grown 256-fold"),
    Knob(
        "schedule",
        ("grid", "longest_first", "persistent"),
        "One tile a thread block, in order or (causal) the longest first; or thread blocks that stay resident",
    ),
    Knob("ctas", (1, 2), "Thread blocks per product. A pair splits K and V between its two SMs"),
)


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    p_path: str
    kv_stages: int
    s_buffers: int
    p_buffers: int
    thread_layout: str
    softmax_registers: int
    poly_percent: int
    rescale: str
    schedule: str
    ctas: int
