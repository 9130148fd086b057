"""The decode configs that serve with no tuning."""

from collections.abc import Iterator
from functools import lru_cache

from fmhatune_kernels.decode.config import KNOBS, NAME
from fmhatune_kernels.decode.plan import MMA_ROWS, Plan, make_plan
from fmhatune_kernels.family import Config, Illegal
from fmhatune_kernels.problem import Problem, Spec

_VALUES = {knob.name: knob.values for knob in KNOBS}
_TILE_ROWS = [int(rows) for rows in _VALUES["tile_m"]]
_LEAST_KEYS_PER_QUERY = 8  # With fewer, loading Q and storing O matter, which only the forward generator overlaps.
_STAGE_BYTES, _STAGES = 32 * 1024, 4  # More in flight only lengthens the queues in front of DRAM.
_MOST_ROWS = 64  # With more rows for a KV head, arithmetic limits mma.sync and the forward generator is faster.


def _legal_plans(spec: Spec, tile_m: int) -> Iterator[Plan]:
    fixed = {"generator": NAME, "tile_m": tile_m, "swap": tile_m <= 2 * MMA_ROWS, "ctas_per_sm": 1}
    fixed |= {"split_keys": 128, "combine": "launch", "loaders": 4, "pdl": True}
    for warps in _VALUES["warps"]:
        for tile_n in _VALUES["tile_n"]:
            for stages in _VALUES["stages"]:
                try:
                    yield make_plan(spec, {**fixed, "warps": warps, "tile_n": tile_n, "stages": stages})
                except Illegal:
                    continue


@lru_cache(maxsize=1024)
def default_config(spec: Spec, rows: int = 8) -> Config:
    """The smallest work tile that holds the rows, with four stages of about 32 KiB."""
    fitting = [tile_m for tile_m in _TILE_ROWS if tile_m < 2 * max(rows, 8)]
    plans = next(filter(None, (list(_legal_plans(spec, tile_m)) for tile_m in reversed(fitting))))
    # Eight warps leave the combine no registers to start early, so only e4m3's conversions or many rows get them.
    warps = 8 if spec.kv_dtype or rows > 2 * MMA_ROWS else 4

    def merit(plan: Plan) -> tuple[int, ...]:
        return -abs(plan.stage_bytes - _STAGE_BYTES), plan.config.warps == warps, -abs(plan.config.stages - _STAGES)

    return max(plans, key=merit).config._asdict()


def _rows(problem: Problem) -> int:
    """The rows that share a KV head in the longest sequence."""
    return problem.seq * problem.heads // problem.kv_heads


def _has_few_queries(problem: Problem) -> bool:
    return problem.cache or problem.seq == 1 or problem.seq_k >= _LEAST_KEYS_PER_QUERY * problem.seq


def suits(problem: Problem) -> bool:
    """Whether it has a chance against the forward generator. For an e4m3 cache it is the only one."""
    return bool(problem.kv_dtype) or (_rows(problem) <= 4 * _MOST_ROWS and _has_few_queries(problem))


def suggested_config(problem: Problem) -> Config | None:
    if suits(problem) and (_rows(problem) <= _MOST_ROWS or problem.kv_dtype):
        return default_config(problem.spec, min(_rows(problem), max(_TILE_ROWS)))
    return None
