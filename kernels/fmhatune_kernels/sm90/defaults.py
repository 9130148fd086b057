"""The default configs of the Hopper kernel, from which a search starts."""

from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Spec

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


def default_config(spec: Spec) -> Config:
    return {**_COMMON, **_BY_HEAD_SIZE[spec.usual_hd], **({"o_path": "rmem"} if spec.varlen else {})}
