"""Every size that the Hopper kernel uses, and whether the hardware has room for them."""

from dataclasses import dataclass
from typing import Any

from fmhatune_kernels import family
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm90.config import LAYOUTS, Config

WARPGROUP = 128
MMA_ROWS = 64
MMA_DEPTH = 16
ELEMENT_BYTES = 2
SMEM_PER_CTA = 232_448
SMEM_PER_SM = 233_472
SMEM_RESERVED = 1024  # by the driver, for each CTA
# A thread's registers after `setmaxnreg`, as (producer, consumer), by the number of consumer warpgroups. Each split
# spends what the launch was given: 65,536 for a CTA, or half of that with one consumer so that two CTAs share an SM.
REGISTER_SPLIT = {1: (24, 232), 2: (24, 240), 3: (32, 160)}
# Addresses, counters and softmax state. ptxas puts no operand of WGMMA in the first 24 registers.
WORKING_REGISTERS = 24
# Of each consumer's ring of shares. The rings and the barriers fit the 1,024 bytes that tiles cannot use.
SHARE_SLOTS, SHARE_BYTES = 8, 32
BOOKKEEPING_BYTES = 1024


@dataclass(frozen=True)
class Plan:
    """The sizes of one variant. It needs no DSL, so the search and the estimate read it too."""

    spec: Spec
    config: Config

    @property
    def padded_hd(self) -> int:
        """The head size of Q and K, padded with zeros to whole rows of a 64-byte swizzle."""
        return -(-self.spec.hd // 32) * 32

    @property
    def padded_hd_v(self) -> int:
        """The head size of V and O, padded likewise."""
        return -(-self.spec.head_size_v // 32) * 32

    @property
    def qk_depth(self) -> int:
        """The columns of Q and K that the QK GEMM reads. The PV GEMM reads none of V's padding at all."""
        return -(-self.spec.hd // MMA_DEPTH) * MMA_DEPTH

    @property
    def warpgroups(self) -> int:
        """The number of consumer warpgroups. The CTA has one more, the producer."""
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
    def stages_o(self) -> bool:
        """Whether O leaves through a staging buffer, which the consumers take in turn."""
        return self.config.o_path == "staged"

    @property
    def cluster_tile_m(self) -> int:
        """The query rows of a work tile: those of one CTA, or of a pair that shares its K and V."""
        return self.config.tile_m * self.config.ctas

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * WARPGROUP

    @property
    def warpgroup_rows(self) -> int:
        """The query rows of one consumer warpgroup."""
        return self.config.tile_m // self.warpgroups

    @property
    def sits_out(self) -> bool:
        """Whether a work tile has several consumers, so that it may have steps in which one of them sees no key."""
        return self.cluster_tile_m > self.warpgroup_rows

    @property
    def rotates_tiles(self) -> bool:
        """Whether each head's last work tile, which is quick if consumers sit it out, goes to every CTA in turn."""
        return self.persistent and self.sits_out and not (self.spec.causal or self.spec.varlen)

    @property
    def joint_stages(self) -> bool:
        """Whether a step's K and the previous step's V share their barriers, which spares a wait and a release.

        K is then released only with V, and two stages would leave no time to load the next.
        """
        return self.config.overlap and self.config.kv_stages > 2

    @property
    def q_buffers(self) -> int:
        """The stages of a consumer's Q pipeline. With two, the next work tile's Q arrives during this one.

        That is a must where O leaves through its Q's buffer. Elsewhere it must not cost the SM a CTA.
        """
        if not self.persistent:
            return 1
        one = self.q_offset + self.warpgroups * (self.q_buffer_bytes + self.p_bytes)
        one += self.staging_bytes + BOOKKEEPING_BYTES
        two = one + self.warpgroups * self.q_buffer_bytes
        return 2 if self.config.o_path == "smem" or 0 < self._ctas_that_fit(two) == self._ctas_that_fit(one) else 1

    @property
    def prefetches_q(self) -> bool:
        """Whether Q's only buffer is released just before it is needed again: too late for a trip to device memory."""
        return self.persistent and self.q_buffers == 1

    # Shared memory holds K, V, Q, P, the staged O, the shares and the barriers, in that order. Every tile's size is a
    # multiple of 1,024 bytes, the period of the widest swizzle.

    @property
    def k_bytes(self) -> int:
        return self.config.tile_n * self.padded_hd * ELEMENT_BYTES

    @property
    def v_bytes(self) -> int:
        return self.config.tile_n * self.padded_hd_v * ELEMENT_BYTES

    @property
    def q_bytes(self) -> int:
        return self.warpgroup_rows * self.padded_hd * ELEMENT_BYTES

    @property
    def o_bytes(self) -> int:
        return self.warpgroup_rows * self.padded_hd_v * ELEMENT_BYTES

    @property
    def q_buffer_columns(self) -> int:
        """The width of Q's buffer, which must also hold O if O leaves through it."""
        return max(self.padded_hd, self.padded_hd_v) if self.config.o_path == "smem" else self.padded_hd

    @property
    def q_buffer_bytes(self) -> int:
        return self.warpgroup_rows * self.q_buffer_columns * ELEMENT_BYTES

    @property
    def p_bytes(self) -> int:
        return self.warpgroup_rows * self.config.tile_n * ELEMENT_BYTES if self.config.p_path == "smem" else 0

    @property
    def staging_bytes(self) -> int:
        return self.o_bytes if self.stages_o else 0

    @property
    def v_offset(self) -> int:
        return self.config.kv_stages * self.k_bytes

    @property
    def q_offset(self) -> int:
        return self.v_offset + self.config.kv_stages * self.v_bytes

    @property
    def p_offset(self) -> int:
        return self.q_offset + self.warpgroups * self.q_buffers * self.q_buffer_bytes

    @property
    def staging_offset(self) -> int:
        return self.p_offset + self.warpgroups * self.p_bytes

    @property
    def share_offset(self) -> int:
        return self.staging_offset + self.staging_bytes

    @property
    def barrier_offset(self) -> int:
        return self.share_offset + self.warpgroups * SHARE_SLOTS * SHARE_BYTES

    @property
    def pipeline_stages(self) -> int:
        """The stages of all the pipelines. Each has two mbarriers, and a packed batch has one more for V's tail."""
        return 2 * self.config.kv_stages + self.warpgroups * (self.q_buffers + self.stages_o)

    @property
    def smem_bytes(self) -> int:
        return self.barrier_offset + 8 * (2 * self.pipeline_stages + self.spec.varlen)

    @property
    def tmem_columns(self) -> int:
        return 0

    @property
    def has_wide_gemm(self) -> bool:
        """Whether a GEMM's accumulator is too wide for a launch with 128 registers a thread.

        ptxas holds each instruction to the registers at launch, and 128 leave room for 192 columns.
        """
        return max(self.padded_hd_v, self.config.tile_n) > 192

    @property
    def reallocates_registers(self) -> bool:
        """Whether the warps call `setmaxnreg`. A lone consumer with a wide GEMM starts with all a thread can have."""
        return self.warpgroups > 1 or not self.has_wide_gemm

    @property
    def max_ctas_per_sm(self) -> int:
        """How many CTAs the registers of an SM have room for."""
        return 2 if self.warpgroups == 1 and not self.has_wide_gemm else 1

    def _ctas_that_fit(self, smem_bytes: int) -> int:
        return min(self.max_ctas_per_sm, SMEM_PER_SM // (smem_bytes + SMEM_RESERVED))

    @property
    def ctas_per_sm(self) -> int:
        return self._ctas_that_fit(self.smem_bytes)

    @property
    def producer_registers(self) -> int:
        return REGISTER_SPLIT[self.warpgroups][0]

    @property
    def consumer_registers(self) -> int:
        return REGISTER_SPLIT[self.warpgroups][1]

    @property
    def needed_registers(self) -> int:
        """The registers that a consumer thread needs. P reuses S's, unless S or the previous P is still needed."""
        config = self.config
        s = config.tile_n // 2
        o = self.spec.head_size_v // 2
        p = config.tile_n // 4 if self.speculative or (config.p_path == "rmem" and config.overlap) else 0
        q = self.padded_hd // 4 if config.q_path == "rmem" else 0
        return self.warpgroup_rows // MMA_ROWS * (s + o + p + q) + WORKING_REGISTERS

    @property
    def exponentiates_early(self) -> bool:
        """Whether a speculative step exponentiates half of S, into spare registers, while the PV GEMM still runs.

        It takes two consumer warpgroups: one was slower for it, and three were no faster.
        """
        extra = self.warpgroup_rows // MMA_ROWS * self.config.tile_n // 4
        return self.config.overlap and self.warpgroups == 2 and self.needed_registers + extra <= self.consumer_registers

    def pingpong_barrier(self, warpgroup: Any) -> Any:
        """The named barrier at which a consumer waits for its ping-pong slot. Barrier 0 is the whole CTA's."""
        return 1 + warpgroup

    def p_barrier(self, warpgroup: Any) -> Any:
        """The named barrier after which a consumer's P is whole in shared memory."""
        return 1 + self.warpgroups + warpgroup


def check_resources(plan: Plan) -> None:
    """Raises `Illegal` if the registers or the shared memory do not suffice."""
    if plan.needed_registers > plan.consumer_registers:
        raise Illegal(
            "registers: the accumulators and operands do not fit a thread",
            f"needs {plan.needed_registers} of {plan.consumer_registers}",
        )
    if plan.has_wide_gemm and plan.warpgroups == 3:
        raise Illegal(
            "registers: a GEMM is too wide for three warpgroups",
            f"tile_n {plan.config.tile_n}, and {plan.padded_hd_v} columns of O",
        )
    if plan.smem_bytes > SMEM_PER_CTA:
        raise Illegal("shared memory: the tiles do not fit a CTA", f"needs {plan.smem_bytes} of {SMEM_PER_CTA} bytes")


def make_plan(spec: Spec, knobs: family.Config) -> Plan:
    """The plan of a config. Raises `Illegal` if the hardware cannot run it."""
    values: dict[str, Any] = dict(knobs)
    plan = Plan(spec, Config(**values))
    if plan.config.tile_m % (plan.warpgroups * MMA_ROWS):
        raise Illegal(
            "MMA shape: each warpgroup needs a multiple of 64 rows",
            f"tile_m {plan.config.tile_m} over {plan.warpgroups} warpgroups",
        )
    if spec.varlen and (plan.config.ctas > 1 or plan.config.o_path != "rmem"):
        raise Illegal(
            "packed batch: a CTA zeroes the tail of its own V, and stores O row by row", "needs ctas 1 and o_path rmem"
        )
    if plan.stages_o and plan.warpgroups != 2:
        raise Illegal(
            "staged O: two consumers share the buffer, and leave a producer warp free to store it",
            f"has {plan.warpgroups} consumer(s)",
        )
    check_resources(plan)
    return plan
