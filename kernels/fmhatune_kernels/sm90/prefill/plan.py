"""The knobs, the defaults and the sizes of the Hopper prefill kernel."""

from dataclasses import dataclass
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
from fmhatune_kernels.sm90.config import Config
from fmhatune_kernels.sm90.plan import BOOKKEEPING_BYTES, MMA_ROWS, SMEM_PER_CTA, Plan, check_resources

KNOBS = (
    GENERATOR_KNOB,
    Knob("tile_m", (128, 192), "Rows of a CTA, which are tokens times heads: 64 for each consumer warpgroup"),
    Knob("tile_n", (64, 80, 96, 112, 128, 160), "Keys of a KV tile"),
    Knob("kv_stages", (2, 3, 4), "Stages of the K pipeline, and of the V pipeline"),
    *DEALING_KNOBS,
)
# The forward kernel's other knobs, as its defaults for a packed batch have them.
_FIXED: dict[str, Any] = {
    "p_path": "rmem",
    "overlap": True,
    "schedule": "persistent",
    "q_path": "smem",
    "o_path": "rmem",
    "rescale": "speculative",
    "ctas": 1,
}
# As the forward kernel's, but two consumers leave the producer more, for its gathers.
_REGISTER_SPLIT = {2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class PrefillPlan(Plan):
    dealing: Dealing

    @property
    def q_buffers(self) -> int:
        """Two if they fit, so that the next item's Q arrives during this one."""
        return 2 if self.q_offset + 2 * self.warpgroups * self.q_bytes + BOOKKEEPING_BYTES <= SMEM_PER_CTA else 1

    @property
    def joint_stages(self) -> bool:
        """K and V have a load warp each."""
        return False

    @property
    def barrier_offset(self) -> int:
        """The work ring takes the place of the shares."""
        return self.share_offset

    @property
    def ring_offset(self) -> int:
        return self.barrier_offset + 16 * self.pipeline_stages

    @property
    def smem_bytes(self) -> int:
        return self.ring_offset + WORK_RING_BYTES

    @property
    def producer_registers(self) -> int:
        return _REGISTER_SPLIT[self.warpgroups][0]

    @property
    def consumer_registers(self) -> int:
        return _REGISTER_SPLIT[self.warpgroups][1]


def make_plan(spec: Spec, knobs: family.Config) -> PrefillPlan:
    """The plan of a config. Raises `Illegal` if the hardware cannot run it."""
    values: dict[str, Any] = dict(knobs)
    tile_m, tile_n = values["tile_m"], values["tile_n"]
    layout = f"{tile_m // MMA_ROWS}wg_pingpong"
    config = Config(tile_m=tile_m, tile_n=tile_n, kv_stages=values["kv_stages"], thread_layout=layout, **_FIXED)
    dealing = Dealing(spec, tile_m, tile_n, values["splits"], values["decode_percent"])
    plan = PrefillPlan(spec, config, dealing)
    check_resources(plan)
    return plan


def default_config(spec: Spec) -> family.Config:
    if max(spec.hd, spec.head_size_v) <= 64:
        tiling = {"tile_m": 192, "tile_n": 128, "kv_stages": 4}
    else:
        # With an O of 256 columns, the forward kernel's 80 keys make a consumer spill here.
        tile_n = 64 if spec.head_size_v > 128 else 96 if spec.hd > 128 else 128
        tiling = {"tile_m": 128, "tile_n": tile_n, "kv_stages": 2}
    return {GENERATOR: NAME, **tiling, **DEALING_DEFAULTS}
