"""The configs of the Hopper backward kernels that serve with no tuning, and from which a search starts."""

from collections.abc import Iterator

from fmhatune_kernels.backward.passes import with_suited_heads
from fmhatune_kernels.family import Config, Illegal
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.sm90.backward.plan import make_plan

_SMS = 132
# With fewer keys for each query than this, clearing and converting dQ's accumulator costs more than a second pass.
_FEW_KEYS = 640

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


def _by_preference(few_keys: bool) -> Iterator[Config]:
    """The fewest passes first, and among those the largest tiles.

    Only narrow heads fit the first. Their exponentials take longer than their GEMMs, so they send dQ within the slot,
    and a second pass never pays.
    """
    yield {"thread_layout": "2wg_pingpong", "dq_path": "tma", "tile_m": 128}
    if not few_keys:
        yield {"thread_layout": "2wg_pingpong", "dq_path": "tma_late"}
    for dv_pass, tile_m in ((False, 128), (False, 64), (False, 48), (True, 64), (True, 48)):
        for dq_tile_n in (128, 64):
            yield {"dv_pass": dv_pass, "tile_m": tile_m, "dq_tile_n": dq_tile_n}


def _is_legal(spec: Spec, config: Config) -> bool:
    try:
        make_plan(spec, config)
    except Illegal:
        return False
    return True


def default_config(spec: Spec, few_keys: bool = False) -> Config:
    # The work tiles of a packed batch differ in ways that only the hardware's own scheduler can even out.
    common = {**_COMMON, "schedule": "grid"} if spec.varlen else _COMMON
    return next(config for knobs in _by_preference(few_keys) if _is_legal(spec, config := {**common, **knobs}))


def suggest(problem: Problem) -> Config:
    lengths = problem.lengths if problem.varlen else [(problem.seq, problem.seq_k)] * problem.batch
    flops_for_one_key = 2 * (problem.hd + problem.spec.head_size_v) * problem.heads * sum(seq for seq, _ in lengths)
    config = default_config(problem.spec, few_keys=problem.flops < _FEW_KEYS * flops_for_one_key)
    return with_suited_heads(config, problem, make_plan(problem.spec, config).passes[-1].resident_rows, _SMS)
