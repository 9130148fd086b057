"""The configs of the Hopper backward kernels that serve with no tuning, and from which a search starts."""

from collections.abc import Iterator

from fmhatune_kernels.backward.passes import with_suited_heads
from fmhatune_kernels.family import Config, Illegal
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.sm90.backward.plan import make_plan

_SMS = 132

_COMMON: Config = {
    "generator": "backward",
    "tile_m": 64,
    "thread_layout": "2wg",
    "stages": 2,
    "dq_path": "pass",
    "dq_transposed": False,
    "dq_tile_n": 0,
    "dv_pass": False,
    "p_path": "rmem",
    "ds_path": "rmem",
    "schedule": "persistent",
    "heads": "group",
}


def _by_preference() -> Iterator[Config]:
    """The fewest passes first, and among those the largest tiles."""
    yield {"thread_layout": "2wg_pingpong", "dq_path": "red", "tile_m": 128, "stages": 3}
    yield {"thread_layout": "2wg_pingpong", "dq_path": "tma"}
    for dv_pass, tile_m in ((False, 128), (False, 64), (False, 48), (True, 64), (True, 48)):
        for dq_tile_n in (128, 64):
            yield {"dv_pass": dv_pass, "tile_m": tile_m, "dq_tile_n": dq_tile_n}


def _is_legal(spec: Spec, config: Config) -> bool:
    try:
        make_plan(spec, config)
    except Illegal:
        return False
    return True


def default_config(spec: Spec) -> Config:
    # The work tiles of a packed batch differ in ways that only the hardware's own scheduler can even out.
    common = {**_COMMON, "schedule": "grid"} if spec.varlen else _COMMON
    return next(config for knobs in _by_preference() if _is_legal(spec, config := {**common, **knobs}))


def suggest(problem: Problem) -> Config:
    config = default_config(problem.spec)
    return with_suited_heads(config, problem, make_plan(problem.spec, config).passes[-1].resident_rows, _SMS)
