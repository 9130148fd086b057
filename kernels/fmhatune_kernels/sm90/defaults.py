"""The default configs of the Hopper kernel, from which a search starts."""

from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import HEAD_SIZES, Spec

_COMMON: Config = {
    "p_path": "rmem",
    "overlap": True,
    "schedule": "persistent",
    "q_path": "smem",
    "o_path": "smem",
    "rescale": "speculative",
    "ctas": 1,
}

_BY_HEAD_SIZE: dict[int, Config] = {
    64: {"tile_m": 192, "tile_n": 128, "kv_stages": 4, "thread_layout": "3wg_pingpong"},
    128: {"tile_m": 192, "tile_n": 64, "kv_stages": 4, "thread_layout": "3wg_pingpong"},
    256: {"tile_m": 128, "tile_n": 80, "kv_stages": 2, "thread_layout": "2wg_pingpong", "o_path": "rmem"},
}


def _tiling(spec: Spec) -> Config:
    """The tiling of the usual head size that holds both Q's and V's, with its KV tile fitted to a narrow V."""
    larger_hd = max(spec.hd, spec.head_size_v)
    tiling = _BY_HEAD_SIZE[min(hd for hd in HEAD_SIZES if hd >= larger_hd)]
    if spec.hd > 128 >= spec.head_size_v:
        # O leaves registers for more keys, as far as shared memory holds them.
        return {**tiling, "tile_n": 128 if spec.hd <= 192 else 96}
    if spec.later_features and larger_hd <= 64 and spec.head_size_v <= 32:
        # With an O of 32 columns, ptxas spills 16 bytes at 128 keys.
        return {**tiling, "tile_n": 96}
    return tiling


def default_config(spec: Spec) -> Config:
    return {**_COMMON, **_tiling(spec), **({"o_path": "rmem"} if spec.varlen else {})}
