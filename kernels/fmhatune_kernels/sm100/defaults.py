"""The default configs of the Blackwell kernel, from which a search starts. They follow from counts, not timings."""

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
    "poly_percent": 12,
    "rescale": "lazy",
    "schedule": "persistent",
    "ctas": 1,
}

_BY_HEAD_SIZE: dict[int, Config] = {
    64: {"kv_stages": 3},
    128: {},
    256: {"tile_m": 128, "thread_layout": "1wg_correction", "poly_percent": 0, "ctas": 2},
}

# A pair halves the reads of K and V. Under a causal mask its 512 rows would waste too much work on the diagonal.
_UNMASKED_128: Config = {"ctas": 2, "poly_percent": 18}

# With heads of 192 and 128, two Q stages still fit tensor memory. Shared memory holds their K and V only if a pair
# splits them or, in a packed batch, if the KV tile is short.
_NARROW_V: Config = {"ctas": 2}


def default_config(spec: Spec) -> Config:
    larger_hd = max(spec.hd, spec.head_size_v)
    if 192 >= spec.hd > 128 >= spec.head_size_v:
        tiling = _NARROW_V
    else:
        tiling = _BY_HEAD_SIZE[min(hd for hd in HEAD_SIZES if hd >= larger_hd)]
    unmasked = _UNMASKED_128 if spec.hd == spec.head_size_v == 128 and not spec.causal else {}
    packed: Config = {"ctas": 1, "tile_n": 64 if larger_hd > 128 else 128} if spec.varlen else {}
    return {**_COMMON, **tiling, **unmasked, **packed}
