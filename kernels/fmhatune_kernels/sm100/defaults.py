"""The default configs of the Blackwell kernel, from which a search starts. They won on the timing model."""

from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import HEAD_SIZES, Spec

_COMMON: Config = {
    "tile_m": 256,
    "tile_n": 128,
    "p_path": "tmem",
    "kv_stages": 2,
    "s_buffers": 1,
    "p_buffers": 1,
    "thread_layout": "2wg_correction",
    "softmax_registers": 192,
    "poly_percent": 30,
    "rescale": "speculative",
    "schedule": "persistent",
    "ctas": 1,
    "mma_order": "awaited",
    "p_parts": 1,
    "stagger": True,
    "poly_place": "spread",
    "pair_waits": "relaxed",
    "o_path": "smem",
}

# At 128, P lies inside S, so a Q stage is one chain of softmax, PV and QK. These make it as short as they can.
_SHORT_CHAIN: Config = {"mma_order": "assumed", "p_parts": 2, "poly_percent": 18, "softmax_registers": 208}

_BY_HEAD_SIZE: dict[int, Config] = {
    64: {"kv_stages": 3, "softmax_registers": 184},
    128: _SHORT_CHAIN,
    256: {
        "tile_m": 128,
        "p_buffers": 2,
        "thread_layout": "1wg_correction",
        "softmax_registers": 232,
        "poly_percent": 0,
        "ctas": 2,
    },
}

# A pair halves the reads of K and V. Under a causal mask its 512 rows would waste too much work on the diagonal.
_UNMASKED_128: Config = {"ctas": 2}

# With heads of 192 and 128, two Q stages still fit tensor memory. Shared memory holds their K and V only if a pair
# splits them or, in a packed batch, if the KV tile is short.
_NARROW_V: Config = {**_SHORT_CHAIN, "softmax_registers": 192, "ctas": 2}


def default_config(spec: Spec) -> Config:
    larger_hd = max(spec.hd, spec.head_size_v)
    if 192 >= spec.hd > 128 >= spec.head_size_v:
        tiling = _NARROW_V
    else:
        tiling = _BY_HEAD_SIZE[min(hd for hd in HEAD_SIZES if hd >= larger_hd)]
    unmasked = _UNMASKED_128 if spec.hd == spec.head_size_v == 128 and not spec.causal else {}
    packed: Config = {"ctas": 1, "tile_n": 64 if larger_hd > 128 else 128} if spec.varlen else {}
    return {**_COMMON, **tiling, **unmasked, **packed}
