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
# The quarters of a row of S, first and one past the last, over which the polynomial exponentials are spread.
POLY_PLACES = {"spread": (0, 4), "early": (0, 3), "late": (1, 4)}


@dataclass(frozen=True)
class Config:
    """A value for each knob. The first release's configs have only the first twelve."""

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
    mma_order: str = "awaited"
    p_parts: int = 1
    stagger: bool = False
    poly_place: str = "spread"
    pair_waits: str = "acquire"
    o_path: str = "smem"


_IN_ORDER = "relies on a thread's MMAs running in the order of their issue, which the PTX manual does not promise"

KNOBS = (
    Knob("tile_m", (128, 256), "Query rows of a CTA: one Q stage of 128 rows, or two in ping-pong"),
    Knob("tile_n", (64, 96, 128, 160, 192, 256), "Keys of a KV tile"),
    Knob("p_path", ("tmem", "smem"), "Whether the PV GEMM reads P from tensor memory or from shared memory"),
    Knob("kv_stages", (2, 3, 4, 5, 6), "Stages of the K pipeline, and of the V pipeline"),
    Knob("s_buffers", (1, 2), "Buffers for S, for each Q stage"),
    Knob("p_buffers", (1, 2), "Buffers for P, for each Q stage. Where tensor memory is short they lie inside S's"),
    Knob("thread_layout", tuple(LAYOUTS), "Softmax warpgroups, and whether correction has a warpgroup of its own"),
    Knob(
        "softmax_registers",
        (176, 184, 192, 200, 208, 232),
        "Registers of a softmax thread. The other roles share the rest",
        fine=True,
    ),
    Knob(
        "poly_percent",
        (0, 12, 18, 25, 30, 38, 44),
        "Share of the exponentials that a polynomial computes on the FMA units",
        fine=True,
    ),
    Knob(
        "rescale",
        ("lazy", "speculative"),
        "Rescale O only when P would pass 256; or also skip the maximum, and redo a step whose P is too large",
        retired=("always",),
    ),
    Knob(
        "schedule",
        ("grid", "longest_first", "persistent", "dynamic"),
        "One work tile for each CTA, in order or (causal only) the longest first; or CTAs that take many, by a fixed "
        "rule or by cluster launch control",
        fine=True,
    ),
    Knob("ctas", (1, 2), "CTAs that share each GEMM. A pair splits K and V between its two SMs"),
    Knob(
        "mma_order",
        ("awaited", "assumed"),
        "A warp for each GEMM, with QK waiting for the PV that reads its buffer; or one for both, with no wait",
        implied=Config.mma_order,
        caveats=(("assumed", _IN_ORDER),),
    ),
    Knob("p_parts", (1, 2), "Signal P whole, or its first three quarters early", implied=Config.p_parts, fine=True),
    Knob(
        "stagger",
        (False, True),
        "Start the second softmax warpgroup half a step after the first",
        implied=Config.stagger,
        fine=True,
    ),
    Knob(
        "poly_place",
        tuple(POLY_PLACES),
        "Where in a row the polynomial exponentials stand: all over, or in its first or last three quarters",
        implied=Config.poly_place,
        fine=True,
    ),
    Knob(
        "pair_waits",
        ("acquire", "relaxed"),
        "In a pair, whether a wait orders all memory, or only tensor memory and shared memory",
        implied=Config.pair_waits,
        fine=True,
    ),
    Knob(
        "o_path",
        ("smem", "rmem"),
        "Whether O leaves through shared memory and TMA, or straight from registers",
        implied=Config.o_path,
        fine=True,
    ),
)
