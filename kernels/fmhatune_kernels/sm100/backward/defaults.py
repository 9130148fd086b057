"""The configs of the Blackwell backward kernels that serve with no tuning. They were chosen on the timing model.

None assumes an order between GEMMs, which only a card could check.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from fmhatune_kernels.backward.passes import with_suited_heads
from fmhatune_kernels.family import Config, Illegal
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.sm100.backward.plan import PANEL, make_plan
from fmhatune_kernels.sm100.plan import ROWS

_SMS = 148

_COMMON: Config = {
    "generator": "backward",
    "tile_m": 128,
    "thread_layout": "2wg",
    "stages": 2,
    "dq_path": "pass",
    "dq_transposed": False,
    "dq_tile_n": 0,
    "dv_pass": False,
    "p_path": "tmem",
    "ds_path": "tmem",
    "mma_order": "awaited",
    "schedule": "persistent",
    "heads": "group",
}


def _by_preference(spec: Spec) -> Iterator[Config]:
    """The fewest passes first, and among those the largest tiles and then the most stages."""
    # A wide dQ takes the columns of dP. With dS out of them its GEMM can go first, and it leaves during that of dK.
    ds_path = "smem" if spec.hd > PANEL else "tmem"
    for stages in (3, 2):
        yield {"dq_path": "tma", "ds_path": ds_path, "stages": stages}
    for dv_pass, tile_m, stages, dq_tile_n in itertools.product((False, True), (128, 96, 64), (3, 2), (128, 96, 64)):
        yield {"dv_pass": dv_pass, "tile_m": tile_m, "dq_tile_n": dq_tile_n, "stages": stages}


def default_config(spec: Spec) -> Config:
    # The work tiles of a packed batch differ in ways that only the hardware's own scheduler can even out.
    common = {**_COMMON, "schedule": "grid"} if spec.varlen else _COMMON
    for knobs in _by_preference(spec):
        with suppress(Illegal):
            make_plan(spec, {**common, **knobs})
            return {**common, **knobs}
    raise AssertionError("three passes of the smallest tiles fit every head size")


def suggest(problem: Problem) -> Config:
    return with_suited_heads(default_config(problem.spec), problem, ROWS, _SMS)
