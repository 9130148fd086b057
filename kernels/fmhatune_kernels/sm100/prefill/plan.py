"""The knobs, the defaults and the sizes of the Blackwell prefill kernel."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fmhatune_kernels import family
from fmhatune_kernels.family import GENERATOR, Knob
from fmhatune_kernels.prefill.dealing import (
    DEALING_DEFAULTS,
    DEALING_KNOBS,
    GENERATOR_KNOB,
    NAME,
    WORK_RING_BYTES,
    Dealing,
)
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100 import config as forward
from fmhatune_kernels.sm100.defaults import default_config as forward_default
from fmhatune_kernels.sm100.plan import ROWS, Plan, check_plan
from fmhatune_kernels.sm100.regions import Region

_FORWARD_KNOBS = {knob.name: replace(knob, implied=None) for knob in forward.KNOBS}
KNOBS = (
    GENERATOR_KNOB,
    Knob("tile_m", (128, 256), "Rows of a CTA, which are tokens times heads: 128 for each softmax warpgroup"),
    replace(_FORWARD_KNOBS["tile_n"], values=(64, 96, 128)),
    replace(_FORWARD_KNOBS["kv_stages"], values=(2, 3, 4)),
    Knob("s_buffers", (1, 2), "Buffers for S and for P, for each Q stage"),
    _FORWARD_KNOBS["mma_order"],
    _FORWARD_KNOBS["p_parts"],
    replace(_FORWARD_KNOBS["poly_percent"], values=(0, 18, 30)),
    *DEALING_KNOBS,
    Knob("claim", ("turn", "counter"), "CTAs take items in turn, or from a counter when they are free", fine=True),
)
# The forward kernel's other knobs. The softmax leaves the dealer and the gathers registers enough.
_FIXED: dict[str, Any] = {
    "p_path": "tmem",
    "softmax_registers": 192,
    "rescale": "speculative",
    "schedule": "persistent",
    "ctas": 1,
    "stagger": True,
    "o_path": "rmem",
}


@dataclass(frozen=True)
class PrefillPlan(Plan):
    dealing: Dealing
    from_counter: bool

    @cached_property
    def smem(self) -> tuple[Region, ...]:
        regions = Plan(self.spec, self.config).smem
        return (*regions, Region("work ring", regions[-1].end, WORK_RING_BYTES, 1, WORK_RING_BYTES))


def make_plan(spec: Spec, knobs: family.Config) -> PrefillPlan:
    """The plan of a config. Raises `Illegal` if the hardware cannot run it."""
    values: dict[str, Any] = dict(knobs)
    own = {name: value for name, value in values.items() if name in _FORWARD_KNOBS}
    layout = f"{values['tile_m'] // ROWS}wg_correction"
    config = forward.Config(thread_layout=layout, p_buffers=values["s_buffers"], **own, **_FIXED)
    dealing = Dealing(spec, config.tile_m, config.tile_n, values["splits"], values["decode_percent"])
    plan = PrefillPlan(spec, config, dealing, from_counter=values["claim"] == "counter")
    check_plan(plan)
    return plan


def default_config(spec: Spec) -> family.Config:
    """The forward kernel's for a packed batch. CTAs take turns, since the timing model cannot follow a counter."""
    packed = forward_default(replace(spec, varlen=True))
    shared = {knob.name: packed[knob.name] for knob in KNOBS if knob.name in packed}
    return {GENERATOR: NAME, **shared, **DEALING_DEFAULTS, "claim": "turn"}
