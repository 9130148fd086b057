"""Every size that the Blackwell kernel uses, and whether the hardware has room for them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fmhatune_kernels import family
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100 import regions
from fmhatune_kernels.sm100.config import LAYOUTS, POLY_PLACES, Config
from fmhatune_kernels.sm100.regions import Region

WARP = 32
WARPS = 4  # in a warpgroup
ROWS = 128  # of a Q stage: one for each lane of tensor memory, and for each thread of a warpgroup
CHUNK = 32  # columns that one instruction moves between tensor memory and registers
STORE_COLUMNS = 64  # columns of O that leave in one TMA store
O_CHUNK = 16  # columns of O that the epilogue rounds at a time
ELEMENT_BYTES = 2
RESPONSE_BYTES = 16  # of cluster launch control
TMEM_COLUMNS = 512
SMEM_PER_CTA = 232_448
SMEM_PER_SM = 233_472
SMEM_RESERVED = 1024  # by the driver, for each CTA
# A thread's registers at launch, by the number of warpgroups. Two take half of an SM's, so that two CTAs can share it.
LAUNCH_REGISTERS = {2: 128, 3: 168, 4: 128}
# What a softmax thread holds beside its scores: a chunk of P, the row's state, addresses and counters.
WORKING_REGISTERS = 48
LEAST_REGISTERS = 32  # of any role


class PipelineShape(NamedTuple):
    """The shape of `copies` like pipelines: their stages, and the arrivals that make a stage full and empty."""

    name: str
    copies: int
    stages: int
    full_arrivals: int
    empty_arrivals: int


@dataclass(frozen=True)
class Plan:
    """The sizes of one variant. It needs no DSL, so the search and the estimate read it too."""

    spec: Spec
    config: Config

    @property
    def padded_hd(self) -> int:
        """The head size of Q and K, padded with zeros to whole rows of a 128-byte swizzle."""
        return -(-self.spec.hd // 64) * 64

    @property
    def padded_hd_v(self) -> int:
        """The head size of V and O, padded with zeros to whole TMA stores of O."""
        return -(-self.spec.head_size_v // STORE_COLUMNS) * STORE_COLUMNS

    # Warp roles.

    @property
    def q_stages(self) -> int:
        """The tiles of 128 queries that a CTA works on at once. Two share each KV tile, in ping-pong."""
        return self.config.tile_m // ROWS

    @property
    def ctas(self) -> int:
        return self.config.ctas

    @property
    def cluster_tile_m(self) -> int:
        """The query rows of a work tile: those of one CTA, or of a pair that shares its K and V."""
        return self.config.tile_m * self.ctas

    @property
    def softmax_warpgroups(self) -> int:
        return LAYOUTS[self.config.thread_layout][0]

    @property
    def has_correction(self) -> bool:
        """Whether a correction warpgroup rescales and stores O. If not, the softmax warps do."""
        return LAYOUTS[self.config.thread_layout][1]

    @cached_property
    def warpgroups(self) -> int:
        """All warpgroups: softmax, correction, and the one whose warps issue the loads and the GEMMs."""
        return self.softmax_warpgroups + self.has_correction + 1

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPS * WARP

    @property
    def persistent(self) -> bool:
        return self.config.schedule == "persistent"

    @property
    def lazy(self) -> bool:
        return self.config.rescale != "always"

    @property
    def speculative(self) -> bool:
        return self.config.rescale == "speculative"

    @property
    def dynamic(self) -> bool:
        return self.config.schedule == "dynamic"

    @property
    def in_order(self) -> bool:
        """Whether one warp issues both GEMMs, and relies on their order."""
        return self.config.mma_order == "assumed"

    @property
    def staggered(self) -> bool:
        return self.config.stagger and self.softmax_warpgroups > 1

    @property
    def stages_o(self) -> bool:
        return self.config.o_path == "smem"

    @property
    def p_parts(self) -> tuple[range, ...]:
        """The columns of each part of P that is signalled on its own. A second part has a quarter of the chunks."""
        columns = range(self.config.tile_n)
        tail = max(len(columns) // CHUNK // 4, 1) * CHUNK
        return (columns,) if self.config.p_parts == 1 else (columns[:-tail], columns[-tail:])

    @property
    def poly_pairs(self) -> int:
        """How many pairs of a row's exponentials the polynomial computes in each step."""
        return round(self.config.tile_n * self.config.poly_percent / 200)

    @cached_property
    def poly_columns(self) -> frozenset[int]:
        """The first column of each such pair. They are spaced evenly, to keep both the MUFU and the FMA units busy."""
        start, end = (quarter * self.config.tile_n // 8 for quarter in POLY_PLACES[self.config.poly_place])
        count = self.poly_pairs
        return frozenset(2 * (start + (2 * index + 1) * (end - start) // (2 * count)) for index in range(count))

    @property
    def qk_runs_ahead(self) -> bool:
        """Whether a Q stage's next S can be computed during the softmax of its present one."""
        return self.config.s_buffers > 1 or not self.p_in_s

    # Registers.

    @property
    def launch_registers(self) -> int:
        return LAUNCH_REGISTERS[self.warpgroups]

    @cached_property
    def spare_registers(self) -> int:
        return self.warpgroups * self.launch_registers - self.softmax_warpgroups * self.config.softmax_registers

    @property
    def issue_registers(self) -> int:
        """What the softmax leaves, or a part of that. An epilogue's thread needs 80 to hold a store with ease."""
        spare = self.spare_registers
        share = min(spare * 2 // 5, spare - 80) if self.has_correction else spare
        return max(share // 8 * 8, LEAST_REGISTERS)

    @property
    def correction_registers(self) -> int:
        return min(self.spare_registers - self.issue_registers, self.launch_registers) if self.has_correction else 0

    @property
    def held_stores(self) -> int:
        """How many stores of O wait in the registers of an epilogue's thread, at two columns to a register."""
        registers = self.correction_registers or self.config.softmax_registers
        return max((registers - WORKING_REGISTERS) // (STORE_COLUMNS // 2), 1)

    @property
    def held_columns(self) -> int:
        """How many scores a softmax thread holds at once. It loads the others twice: for the maximum, and for P."""
        tile_n = self.config.tile_n
        if tile_n + WORKING_REGISTERS <= self.config.softmax_registers:
            return tile_n
        return -(-tile_n // (2 * CHUNK)) * CHUNK

    # Tensor memory, in columns.

    @property
    def p_in_tmem(self) -> bool:
        return self.config.p_path == "tmem"

    @cached_property
    def p_in_s(self) -> bool:
        """Whether each P overwrites the first half of the S that it came from, and has no columns of its own."""
        config = self.config
        apart = self.padded_hd_v + config.s_buffers * config.tile_n + config.p_buffers * config.tile_n // 2
        return self.p_in_tmem and (self.in_order or self.q_stages * apart > TMEM_COLUMNS)

    @property
    def releases_p(self) -> bool:
        """Whether the PV GEMM tells the softmax that it has read P. If P lies inside S, the next S usually does."""
        return not self.p_in_s or (self.speculative and self.config.p_buffers > 1)

    @cached_property
    def tmem(self) -> tuple[Region, ...]:
        """The regions of tensor memory. Within each, the first Q stage's buffers come before the second's."""
        config = self.config
        own_p = config.p_buffers if self.p_in_tmem and not self.p_in_s else 0
        return regions.pack(
            [
                ("O", self.padded_hd_v, self.q_stages),
                ("S", config.tile_n, self.q_stages * config.s_buffers),
                ("P", config.tile_n // 2, self.q_stages * own_p),
            ]
        )

    def tmem_region(self, name: str) -> Region:
        if name == "P" and self.p_in_s:
            return self.tmem_region("S")._replace(name="P", size=self.config.tile_n // 2)
        return next(region for region in self.tmem if region.name == name)

    @property
    def tmem_columns(self) -> int:
        """The columns to allocate, which must be a power of two."""
        return 1 << (self.tmem[-1].end - 1).bit_length()

    # Shared memory, in bytes.

    @cached_property
    def pipelines(self) -> tuple[PipelineShape, ...]:
        """All the pipelines. A TMA copy or a GEMM arrives once, and warps arrive one by one, from both CTAs."""
        config, warps = self.config, WARPS * self.ctas
        working_warps = (2 + (self.warpgroups - 1) * WARPS) * self.ctas + (1 if self.in_order else 2)
        return (
            PipelineShape("K", 1, config.kv_stages, 1, 1),
            PipelineShape("V", 1, config.kv_stages, 1, 1),
            PipelineShape("Q", self.q_stages, 1, 1, 1),
            PipelineShape("S", self.q_stages, config.s_buffers, 1, 1 if self.p_in_s else warps),
            PipelineShape("P", self.q_stages, config.p_buffers, warps, 1),
            PipelineShape("P tail", self.q_stages * (config.p_parts - 1), config.p_buffers, warps, 1),
            PipelineShape("O", self.q_stages, 1, 1, warps),
            PipelineShape("scales", self.q_stages * self.has_correction, 1, WARPS, WARPS),
            PipelineShape("stagger", int(self.staggered), 1, WARPS, WARPS),
            PipelineShape("work", int(self.dynamic), 2, 1, working_warps),
        )

    @cached_property
    def smem(self) -> tuple[Region, ...]:
        """The regions of shared memory. A matrix's size is a multiple of 1,024 bytes, the widest swizzle's period."""
        config = self.config
        qk_row_bytes = self.padded_hd * ELEMENT_BYTES
        v_row_bytes = self.padded_hd_v * ELEMENT_BYTES
        storing_warpgroups = 1 if self.has_correction else self.softmax_warpgroups
        return regions.pack(
            [
                ("K", config.tile_n * qk_row_bytes // self.ctas, config.kv_stages),
                ("V", config.tile_n * v_row_bytes // self.ctas, config.kv_stages),
                ("Q", ROWS * qk_row_bytes, self.q_stages),
                ("P", ROWS * config.tile_n * ELEMENT_BYTES, 0 if self.p_in_tmem else self.q_stages * config.p_buffers),
                ("O", WARP * STORE_COLUMNS * ELEMENT_BYTES, WARPS * storing_warpgroups * self.stages_o),
                ("scales", ROWS * 4, self.q_stages * self.has_correction),
                ("barriers", 16, sum(shape.copies * shape.stages for shape in self.pipelines)),
                ("responses", RESPONSE_BYTES, 2 * self.dynamic),
                ("tmem address", 16, 1),
                ("V tail barrier", 16, int(self.spec.varlen)),
            ]
        )

    def smem_region(self, name: str) -> Region:
        return next(region for region in self.smem if region.name == name)

    @property
    def smem_bytes(self) -> int:
        return self.smem[-1].end

    @property
    def max_ctas_per_sm(self) -> int:
        """How many CTAs the registers of an SM have room for."""
        return 2 if self.warpgroups == 2 else 1

    @property
    def ctas_per_sm(self) -> int:
        by_smem = SMEM_PER_SM // (self.smem_bytes + SMEM_RESERVED)
        return min(self.max_ctas_per_sm, by_smem, TMEM_COLUMNS // self.tmem_columns)


def check_plan(plan: Plan) -> None:
    """Raises `Illegal` if the hardware cannot run it."""
    spec, config = plan.spec, plan.config
    if config.schedule == "longest_first" and not spec.causal:
        raise Illegal("schedule: work tiles differ in length only under a causal mask", "longest_first with no mask")
    if spec.varlen and config.ctas > 1:
        raise Illegal("packed batch: a CTA zeroes the tail of its own V", "needs ctas 1")
    if plan.softmax_warpgroups > plan.q_stages:
        raise Illegal(
            "thread layout: each softmax warpgroup needs a Q stage of 128 rows",
            f"{config.thread_layout} with tile_m {config.tile_m}",
        )
    if plan.issue_registers + LEAST_REGISTERS * plan.has_correction > plan.spare_registers:
        raise Illegal("registers: the softmax leaves too few for the other roles", f"{plan.spare_registers} are left")
    if plan.in_order and not plan.p_in_tmem:
        raise Illegal("mma order: only P inside S ties QK to PV", "needs p_path tmem")
    regions.check("tensor memory", "columns", plan.tmem, TMEM_COLUMNS)
    if plan.p_in_s and config.p_buffers != config.s_buffers:
        raise Illegal(
            "tensor memory: P must overlap S, which takes as many P buffers as S buffers",
            f"s_buffers {config.s_buffers}, p_buffers {config.p_buffers}",
        )
    if plan.speculative and plan.held_columns < config.tile_n:
        raise Illegal("registers: a speculative softmax keeps its whole row of S", f"tile_n {config.tile_n}")
    regions.check("shared memory", "bytes", plan.smem, SMEM_PER_CTA)


def make_plan(spec: Spec, knobs: family.Config) -> Plan:
    values: dict[str, Any] = dict(knobs)
    plan = Plan(spec, Config(**values))
    check_plan(plan)
    return plan
