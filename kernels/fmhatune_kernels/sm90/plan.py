"""Every size that the Hopper kernel uses, and whether the hardware has room for them."""

from dataclasses import dataclass
from typing import Any

from fmhatune_kernels import family
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm90.config import LAYOUTS, Config

WARPGROUP = 128
MMA_ROWS = 64
ELEMENT_BYTES = 2
SMEM_PER_BLOCK = 232_448
SMEM_PER_SM = 233_472
SMEM_RESERVED = 1024  # by the driver, for each block
# Registers a thread after reallocation, as (producer, consumer), by consumer warpgroups. Each split spends what the
# launch was given: 65,536 a block, or half of that with one consumer so that two blocks can share an SM.
REGISTER_SPLIT = {1: (24, 232), 2: (24, 240), 3: (32, 160)}
# Addresses, counters and softmax state. ptxas puts no operand of WGMMA in the first 24 registers.
WORKING_REGISTERS = 24


@dataclass(frozen=True)
class Plan:
    spec: Spec
    config: Config

    @property
    def width(self) -> int:
        """The head size, padded with zeros to whole rows of a 64-byte swizzle."""
        return -(-self.spec.hd // 32) * 32

    @property
    def warpgroups(self) -> int:
        """Consumers. One more warpgroup moves data."""
        return LAYOUTS[self.config.thread_layout][0]

    @property
    def pingpong(self) -> bool:
        return LAYOUTS[self.config.thread_layout][1]

    @property
    def persistent(self) -> bool:
        return self.config.schedule == "persistent"

    @property
    def speculative(self) -> bool:
        return self.config.rescale == "speculative"

    @property
    def span(self) -> int:
        """Query rows that meet the same key blocks: those of a block, or of a pair."""
        return self.config.tile_m * self.config.ctas

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * WARPGROUP

    @property
    def rows(self) -> int:
        """Query rows of one consumer warpgroup."""
        return self.config.tile_m // self.warpgroups

    @property
    def q_stages(self) -> int:
        """O leaves through the slot that its Q came in by, while the next tile's Q is in use in another."""
        return 2 if self.persistent and self.config.o_path == "smem" else 1

    # Shared memory holds K, V, Q, P and the barriers, in that order. Every tile's size is a multiple of 1,024 bytes,
    # the period of the widest swizzle.

    @property
    def kv_bytes(self) -> int:
        return self.config.tile_n * self.width * ELEMENT_BYTES

    @property
    def q_bytes(self) -> int:
        return self.rows * self.width * ELEMENT_BYTES

    @property
    def p_bytes(self) -> int:
        return self.rows * self.config.tile_n * ELEMENT_BYTES if self.config.p_path == "smem" else 0

    @property
    def v_offset(self) -> int:
        return self.config.kv_stages * self.kv_bytes

    @property
    def q_offset(self) -> int:
        return 2 * self.v_offset

    @property
    def p_offset(self) -> int:
        return self.q_offset + self.warpgroups * self.q_stages * self.q_bytes

    @property
    def barrier_offset(self) -> int:
        return self.p_offset + self.warpgroups * self.p_bytes

    @property
    def slots(self) -> int:
        """Of all the channels. Each has two barriers, and after them comes one for a packed batch's tails."""
        return 2 * self.config.kv_stages + self.warpgroups * self.q_stages

    @property
    def smem_bytes(self) -> int:
        return self.barrier_offset + 8 * (2 * self.slots + self.spec.varlen)

    @property
    def tmem_columns(self) -> int:
        return 0

    @property
    def wide(self) -> bool:
        """ptxas holds each instruction to the registers at launch, and 128 leave room for 192 columns of a product."""
        return max(self.width, self.config.tile_n) > 192

    @property
    def reallocates(self) -> bool:
        """A lone consumer of wide products has the SM to itself, and all the registers that a thread can have."""
        return self.warpgroups > 1 or not self.wide

    @property
    def max_blocks_per_sm(self) -> int:
        """As far as registers go."""
        return 2 if self.warpgroups == 1 and not self.wide else 1

    @property
    def blocks_per_sm(self) -> int:
        return min(self.max_blocks_per_sm, SMEM_PER_SM // (self.smem_bytes + SMEM_RESERVED))

    @property
    def producer_registers(self) -> int:
        return REGISTER_SPLIT[self.warpgroups][0]

    @property
    def consumer_registers(self) -> int:
        return REGISTER_SPLIT[self.warpgroups][1]

    @property
    def needed_registers(self) -> int:
        """What a consumer thread holds at once. Unless S or the last P is still needed, P takes S's place."""
        config, hd = self.config, self.width
        p = config.tile_n // 4 if self.speculative or (config.p_path == "rmem" and config.overlap) else 0
        q = hd // 4 if config.q_path == "rmem" else 0
        return self.rows // MMA_ROWS * (hd // 2 + config.tile_n // 2 + p + q) + WORKING_REGISTERS

    @property
    def weighs_early(self) -> bool:
        """Whether a speculative step works out half its weights before the last P is free, in registers of their own.

        One warpgroup was slower for it, and three no faster.
        """
        extra = self.rows // MMA_ROWS * self.config.tile_n // 4
        return self.config.overlap and self.warpgroups == 2 and self.needed_registers + extra <= self.consumer_registers

    def turn_barrier(self, warpgroup: Any) -> Any:
        """The named barrier at which a consumer waits for its turn. Barrier 0 is the whole block's."""
        return 1 + warpgroup

    def p_barrier(self, warpgroup: Any) -> Any:
        """The named barrier after which a consumer's P is whole in shared memory."""
        return 1 + self.warpgroups + warpgroup


def make_plan(spec: Spec, knobs: family.Config) -> Plan:
    values: dict[str, Any] = dict(knobs)
    plan = Plan(spec, Config(**values))
    if plan.config.tile_m % (plan.warpgroups * MMA_ROWS):
        raise Illegal(
            "MMA shape: each warpgroup needs a multiple of 64 rows",
            f"tile_m {plan.config.tile_m} over {plan.warpgroups} warpgroups",
        )
    if spec.varlen and (plan.config.ctas > 1 or plan.config.o_path == "smem"):
        raise Illegal("packed batch: a block trims its own V, and stores O row by row", "needs ctas 1 and o_path rmem")
    if plan.needed_registers > plan.consumer_registers:
        raise Illegal(
            "registers: the accumulators and operands do not fit a thread",
            f"needs {plan.needed_registers} of {plan.consumer_registers}",
        )
    if plan.wide and plan.warpgroups == 3:
        raise Illegal("registers: a product is too wide for three warpgroups", f"tile_n {plan.config.tile_n}")
    if plan.smem_bytes > SMEM_PER_BLOCK:
        raise Illegal(
            "shared memory: the tiles do not fit a block", f"needs {plan.smem_bytes} of {SMEM_PER_BLOCK} bytes"
        )
    return plan
