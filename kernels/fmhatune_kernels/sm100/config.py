"""The knobs of the Blackwell generator."""

from dataclasses import dataclass

from fmhatune_kernels.family import Knob

# The number of softmax warpgroups, and whether a correction warpgroup rescales and stores O for them.
LAYOUTS = {
    "1wg": (1, False),
    "1wg_correction": (1, True),
    "2wg": (2, False),
    "2wg_correction": (2, True),
}

KNOBS = (
    Knob("tile_m", (128, 256), "Query rows of a CTA: one Q stage of 128 rows, or two in ping-pong"),
    Knob("tile_n", (64, 96, 128, 160, 192, 256), "Keys of a KV tile"),
    Knob("p_path", ("tmem", "smem"), "Whether the PV GEMM reads P from tensor memory or from shared memory"),
    Knob("kv_stages", (2, 3, 4, 5, 6), "Stages of the K pipeline, and of the V pipeline"),
    Knob("s_buffers", (1, 2), "Buffers for S, for each Q stage"),
    Knob("p_buffers", (1, 2), "Buffers for P, for each Q stage. Where tensor memory is short they lie inside S's"),
    Knob("thread_layout", tuple(LAYOUTS), "Softmax warpgroups, and whether correction has a warpgroup of its own"),
    Knob("softmax_registers", (176, 192, 208), "Registers of a softmax thread. The other roles share the rest"),
    Knob("poly_percent", (0, 12, 18, 30), "Share of the exponentials that a polynomial computes on the FMA units"),
    Knob("rescale", ("always", "lazy"), "Rescale O at every step, or only when P would pass 256"),
    Knob(
        "schedule",
        ("grid", "longest_first", "persistent"),
        "One work tile for each CTA, in order or (causal only) the longest first; or persistent CTAs that take many",
    ),
    Knob("ctas", (1, 2), "CTAs that share each GEMM. A pair splits K and V between its two SMs"),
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
