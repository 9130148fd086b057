"""The Hopper kernel's default configs, from which a search starts, and the shortlists for calls with no tuning."""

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

# By the widest head that they hold: (tile_m, tile_n, kv_stages, o_path). The first is for long sequences. The lower
# tiles waste fewer rows on short ones and fewer keys under a window, and fill the SMs where there are few heads.
# The estimate cannot foresee every spill, so the tilings that it favours but that spill badly are left out.
_SHORTLISTS = {
    64: ((192, 128, 4, "smem"), (192, 96, 4, "smem"), (128, 128, 4, "smem"), (64, 112, 3, "smem"), (64, 96, 3, "smem")),
    80: ((192, 112, 3, "smem"), (192, 96, 4, "smem"), (128, 128, 3, "smem"), (192, 64, 4, "smem"), (64, 64, 3, "smem")),
    96: ((192, 96, 4, "smem"), (128, 128, 3, "smem"), (192, 64, 4, "smem"), (64, 64, 3, "smem")),
    128: ((128, 128, 2, "smem"), (192, 64, 4, "smem"), (64, 64, 2, "smem")),
    192: ((128, 80, 2, "rmem"), (128, 64, 2, "smem"), (64, 48, 2, "rmem")),
    256: ((128, 64, 2, "staged"), (64, 64, 2, "smem")),
}
_LAYOUTS = {64: "1wg", 128: "2wg_pingpong", 192: "3wg_pingpong"}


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


def _config(spec: Spec, tiling: Config) -> Config:
    return {**_COMMON, **tiling, **({"o_path": "rmem"} if spec.varlen else {})}


def default_config(spec: Spec) -> Config:
    return _config(spec, _tiling(spec))


def shortlist(spec: Spec) -> list[Config]:
    """The configs for calls with no tuning. A default that was fitted to a narrow V takes the first tiling's place.

    Before them all comes that tiling for a pair of CTAs. It reads half as much from the L2, and at the power cap the
    energy so saved is speed, which the estimate does not know.
    """
    width = min(width for width in _SHORTLISTS if width >= max(spec.hd, spec.head_size_v))
    tilings: list[Config] = [
        {"tile_m": rows, "tile_n": keys, "kv_stages": stages, "o_path": o_path, "thread_layout": _LAYOUTS[rows]}
        for rows, keys, stages, o_path in _SHORTLISTS[width]
    ]
    if _tiling(spec) not in _BY_HEAD_SIZE.values():
        tilings[0] = _tiling(spec)
    pair = [] if spec.varlen else [{**tilings[0], "ctas": 2}]
    return [_config(spec, tiling) for tiling in (*pair, *tilings)]
