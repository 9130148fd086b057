"""Every size that the Hopper backward kernels use, and whether the hardware has room for them."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fmhatune_kernels import family
from fmhatune_kernels.backward.passes import FLOAT_BYTES, BasePass, Stages, gradients_by_pass
from fmhatune_kernels.backward.workspace import Workspace
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm90.backward.config import LAYOUTS, Config
from fmhatune_kernels.sm90.plan import (
    ELEMENT_BYTES,
    MMA_ROWS,
    REGISTER_SPLIT,
    SMEM_PER_CTA,
    WARPGROUP,
    WORKING_REGISTERS,
)

DS_BUFFERS = 2  # in a pass that adds to dQ, where each consumer reads the other's dS
_MOST_EARLY_PAIRS = 8
_WIDEST_GEMM_OF_THREE = 192  # columns. ptxas holds each instruction to the 128 registers of a thread at launch.


def _padded(hd: int) -> int:
    """A head size, padded with zeros to whole rows of a 64-byte swizzle."""
    return -(-hd // 32) * 32


def swizzle_columns(columns: int) -> int:
    """The 16-bit columns in a row of the widest swizzle that divides so many."""
    return math.gcd(columns, 64)


@dataclass(frozen=True)
class Pass(BasePass):
    """A pass on Hopper."""

    config: Config

    @property
    def hd(self) -> int:
        return _padded(self.spec.hd)

    @property
    def hd_v(self) -> int:
        return _padded(self.spec.head_size_v)

    @property
    def warpgroups(self) -> int:
        """The number of consumer warpgroups. The CTA has one more, the producer."""
        return LAYOUTS[self.config.thread_layout][0]

    @property
    def pingpong(self) -> bool:
        return self.adds_to_dq and LAYOUTS[self.config.thread_layout][1]

    @property
    def resident_rows(self) -> int:
        return self.warpgroups * MMA_ROWS

    @property
    def dq_piece(self) -> tuple[int, int]:
        """The queries and the channels of dQ that one of the two consumers computes in a step."""
        if self.config.tile_m == 2 * MMA_ROWS and not self.config.dq_transposed:
            return MMA_ROWS, self.hd
        return self.config.tile_m, self.hd // 2

    @property
    def dq_by_tma(self) -> bool:
        return self.adds_to_dq and self.config.dq_path in ("tma", "tma_late")

    @property
    def p_in_smem(self) -> bool:
        return self.has_dv and self.config.p_path == "smem"

    @property
    def ds_in_smem(self) -> bool:
        """Whether the GEMM that accumulates the resident side's dK or dQ reads dS from shared memory."""
        return self.needs_ds and self.config.ds_path == "smem"

    def _smem_sizes(self, stages: Stages) -> dict[str, int]:
        """The bytes of each region of shared memory, in order. Tiles are multiples of 1,024, a swizzle's period."""
        resident, streamed = self.resident_rows * ELEMENT_BYTES, self.streamed_rows * ELEMENT_BYTES
        scores = self.resident_rows * streamed
        row_values = self.streamed_rows * FLOAT_BYTES * self.over_keys
        return {
            "resident_score": stages.resident_score * resident * self.hd,
            "resident_value": stages.resident_value * resident * self.hd_v,
            "streamed_score": stages.streamed_score * streamed * self.hd,
            "streamed_value": stages.streamed_value * streamed * self.hd_v,
            "ds": scores * (DS_BUFFERS if self.adds_to_dq else self.ds_in_smem),
            "p": scores * self.p_in_smem,
            "dq": self.streamed_rows * self.hd * FLOAT_BYTES * self.dq_by_tma,
            "lse_log2": stages.streamed_score * row_values,
            "delta": stages.streamed_value * row_values,
            "barriers": 8 * (2 * sum(stages) + 2),  # Two for each stage, and one for each producer warp's tail.
        }

    @cached_property
    def stages(self) -> Stages:
        """The config's stages, with the value tensor one short if need be, and K or Q twice if there is room.

        A second stage lets a persistent CTA load its next work tile's K or Q while it still works with this one's.
        """
        stages, value = self.config.stages, int(self.needs_ds)
        wishes = [Stages(1 + self.persistent, value, stages, stages), Stages(1, value, stages, stages)]
        fitting = (wish for wish in wishes if sum(self._smem_sizes(wish).values()) <= SMEM_PER_CTA)
        return next(fitting, Stages(1, value, stages, stages - 1))

    @cached_property
    def smem_offsets(self) -> dict[str, int]:
        sizes = self._smem_sizes(self.stages)
        return dict(zip([*sizes, "end"], itertools.accumulate(sizes.values(), initial=0), strict=True))

    @property
    def smem_bytes(self) -> int:
        return self.smem_offsets["end"]

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * WARPGROUP

    @property
    def producer_registers(self) -> int:
        return REGISTER_SPLIT[self.warpgroups][0]

    @property
    def consumer_registers(self) -> int:
        return REGISTER_SPLIT[self.warpgroups][1]

    @property
    def needed_registers(self) -> int:
        """A consumer thread's registers, at the larger of its two peaks: with S and dP, and with P, dS and dQ."""
        tile = self.streamed_rows // 2
        accumulators = (self.hd * self.needs_ds + self.hd_v * self.has_dv) // 2
        early_p = tile // 2 * (self.has_dv and (self.spec.softcap or not self.needs_ds))
        operands = tile // 2 * (self.has_dv + self.needs_ds)
        dq = self.streamed_rows * self.hd // (2 * WARPGROUP) * self.adds_to_dq
        return accumulators + max(tile * (1 + self.needs_ds) + early_p, operands + dq) + WORKING_REGISTERS

    @property
    def early_pairs(self) -> int:
        """How many pairs of a step's LSE a thread has the registers to load before S is there."""
        return min(self.streamed_rows // 8, (self.consumer_registers - self.needed_registers) // 2, _MOST_EARLY_PAIRS)


@dataclass(frozen=True)
class Plan:
    """The passes of one variant. It needs no DSL, so the search reads it too."""

    spec: Spec
    config: Config

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        return tuple(Pass(self.spec, self.config, gradients) for gradients in gradients_by_pass(self.config))

    @property
    def workspace(self) -> Workspace:
        dq_columns = _padded(self.spec.hd) * (self.config.dq_path != "pass")
        return Workspace(self.spec, self.config.tile_m, dq_columns, by_head=self.config.heads == "one")

    @property
    def smem_bytes(self) -> int:
        return max(each.smem_bytes for each in self.passes)

    @property
    def tmem_columns(self) -> int:
        return 0


def _check_dq(spec: Spec, config: Config) -> None:
    own_pass = config.dq_path == "pass"
    if spec.deterministic and not own_pass:
        raise Illegal("deterministic: CTAs add to dQ in any order", "needs dq_path pass")
    if own_pass != (config.dq_tile_n > 0) or (own_pass and config.dq_transposed):
        raise Illegal("dQ: dq_tile_n is for its own pass, and dq_transposed for the other paths", config.dq_path)
    if own_pass and LAYOUTS[config.thread_layout][1]:
        raise Illegal("ping-pong: it is for a pass that adds to dQ", "needs another dq_path")
    if own_pass:
        return
    if config.dq_path == "tma_late" and not LAYOUTS[config.thread_layout][1]:
        raise Illegal("dQ: tma_late is for ping-pong", config.thread_layout)
    if LAYOUTS[config.thread_layout][0] != 2:
        raise Illegal("dQ: a step's part is shared by two warpgroups", config.thread_layout)
    name, rows = ("the padded hd", _padded(spec.hd) // 2) if config.dq_transposed else ("tile_m", config.tile_m)
    if rows % MMA_ROWS:
        raise Illegal("MMA shape: each warpgroup needs a multiple of 64 rows of dQ", f"{name} gives {rows}")


def _check_resources(each: Pass) -> None:
    which = f"the pass for {', '.join(each.gradients)}"
    if each.needed_registers > each.consumer_registers:
        raise Illegal(
            "registers: the accumulators and operands do not fit a thread",
            f"{which} needs {each.needed_registers} of {each.consumer_registers}",
        )
    if each.warpgroups == 3 and max(each.hd, each.hd_v) > _WIDEST_GEMM_OF_THREE:
        raise Illegal("registers: a GEMM is too wide for three warpgroups", f"{max(each.hd, each.hd_v)} columns")
    if each.pingpong and each.persistent and each.stages.resident_score == 1:
        raise Illegal("shared memory: ping-pong reads a work tile's K during the next", f"{which} has room for one")
    if each.pingpong and each.has_dv and each.stages.streamed_value == 1:
        raise Illegal("shared memory: ping-pong reads the dO of two steps at once", f"{which} has room for one")
    if each.smem_bytes > SMEM_PER_CTA:
        raise Illegal(
            "shared memory: the tiles do not fit a CTA", f"{which} needs {each.smem_bytes} of {SMEM_PER_CTA} bytes"
        )


def make_plan(spec: Spec, knobs: family.Config) -> Plan:
    """The plan of a config. Raises `Illegal` if the hardware cannot run it."""
    values: dict[str, Any] = dict(knobs)
    plan = Plan(spec, Config(**values))
    _check_dq(spec, plan.config)
    for each in plan.passes:
        _check_resources(each)
    return plan
