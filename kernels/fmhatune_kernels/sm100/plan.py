"""Every size that the Blackwell kernel uses, and whether the hardware has room for them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fmhatune_kernels import family
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100 import regions
from fmhatune_kernels.sm100.config import LAYOUTS, Config
from fmhatune_kernels.sm100.regions import Region

WARP = 32
WARPS = 4  # in a warpgroup
ROWS = 128  # of a tile: one for each lane of tensor memory, and for each thread of a warpgroup
CHUNK = 32  # columns that one instruction moves between tensor memory and registers
SLAB = 64  # columns of O that leave in one TMA store
ELEMENT_BYTES = 2
TMEM_COLUMNS = 512
SMEM_PER_BLOCK = 232_448
SMEM_PER_SM = 233_472
SMEM_RESERVED = 1024  # by the driver, for each block
# Registers a thread at launch, by warpgroups. Two warpgroups take half of the file, so that two blocks can share an SM.
LAUNCH_REGISTERS = {2: 128, 3: 168, 4: 128}
# What a softmax thread holds beside its scores: a chunk of P, the row's state, addresses and counters.
WORKING_REGISTERS = 48


class Ring(NamedTuple):
    """`copies` channels of `stages` slots, and the arrivals that fill and that free a slot."""

    name: str
    copies: int
    stages: int
    fill: int
    free: int


@dataclass(frozen=True)
class Plan:
    spec: Spec
    config: Config

    @property
    def width(self) -> int:
        """The head size, padded with zeros to whole slabs."""
        return -(-self.spec.hd // SLAB) * SLAB

    # Who does what.

    @property
    def tiles(self) -> int:
        """Tiles of 128 queries that a block works on at once."""
        return self.config.tile_m // ROWS

    @property
    def ctas(self) -> int:
        return self.config.ctas

    @property
    def span(self) -> int:
        """Query rows that meet the same key blocks: those of a block, or of a pair."""
        return self.config.tile_m * self.ctas

    @property
    def softmax_warpgroups(self) -> int:
        return LAYOUTS[self.config.thread_layout][0]

    @property
    def has_correction(self) -> bool:
        """Whether a warpgroup of its own corrects O and writes it out. If not, the softmax warps do."""
        return LAYOUTS[self.config.thread_layout][1]

    @property
    def warpgroups(self) -> int:
        """Softmax, correction, and the one whose warps issue the loads and the products."""
        return self.softmax_warpgroups + self.has_correction + 1

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPS * WARP

    @property
    def persistent(self) -> bool:
        return self.config.schedule == "persistent"

    @property
    def lazy(self) -> bool:
        return self.config.rescale == "lazy"

    @property
    def poly_pairs(self) -> int:
        """Pairs of a row's exponentials, in each step, that the polynomial computes."""
        return round(self.config.tile_n * self.config.poly_percent / 200)

    @property
    def scores_run_ahead(self) -> bool:
        """Whether a tile's next S can be computed during the softmax of its present one."""
        return self.config.s_buffers > 1 or not self.p_in_s

    @property
    def overlaps(self) -> bool:
        """Whether an SM's tensor cores have work while a softmax runs."""
        return self.scores_run_ahead or self.tiles > 1 or self.blocks_per_sm > 1

    # Registers.

    @property
    def launch_registers(self) -> int:
        return LAUNCH_REGISTERS[self.warpgroups]

    @property
    def _spare_registers(self) -> int:
        return self.warpgroups * self.launch_registers - self.softmax_warpgroups * self.config.softmax_registers

    @property
    def issue_registers(self) -> int:
        share = self._spare_registers * 2 // 5 if self.has_correction else self._spare_registers
        return max(share // 8 * 8, 40)

    @property
    def correction_registers(self) -> int:
        return min(self._spare_registers - self.issue_registers, self.launch_registers) if self.has_correction else 0

    @property
    def held_columns(self) -> int:
        """Scores that a thread holds at once. It reads the rest of its row twice: for the maximum, and for P."""
        tile_n = self.config.tile_n
        return (
            tile_n if tile_n + WORKING_REGISTERS <= self.config.softmax_registers else -(-tile_n // (2 * CHUNK)) * CHUNK
        )

    # Tensor memory, in columns.

    @property
    def p_in_tmem(self) -> bool:
        return self.config.p_path == "tmem"

    @property
    def p_in_s(self) -> bool:
        """Whether each P overwrites the first half of the S that it came from, for want of columns of its own."""
        config = self.config
        apart = self.width + config.s_buffers * config.tile_n + config.p_buffers * config.tile_n // 2
        return self.p_in_tmem and self.tiles * apart > TMEM_COLUMNS

    @property
    def tmem(self) -> tuple[Region, ...]:
        """Within a region, the first tile's buffers come before the second's."""
        config = self.config
        own_p = config.p_buffers if self.p_in_tmem and not self.p_in_s else 0
        return regions.pack(
            [
                ("O", self.width, self.tiles),
                ("S", config.tile_n, self.tiles * config.s_buffers),
                ("P", config.tile_n // 2, self.tiles * own_p),
            ]
        )

    def columns(self, name: str) -> Region:
        if name == "P" and self.p_in_s:
            return self.columns("S")._replace(name="P", size=self.config.tile_n // 2)
        return next(region for region in self.tmem if region.name == name)

    @property
    def tmem_columns(self) -> int:
        """As allocated: a power of two."""
        return 1 << (self.tmem[-1].end - 1).bit_length()

    # Shared memory, in bytes.

    @property
    def rings(self) -> tuple[Ring, ...]:
        """A copy and a product arrive once. Warps arrive one by one, from both blocks of a pair."""
        config, warps = self.config, WARPS * self.ctas
        return (
            Ring("K", 1, config.kv_stages, 1, 1),
            Ring("V", 1, config.kv_stages, 1, 1),
            Ring("Q", self.tiles, 1, 1, 1),
            Ring("S", self.tiles, config.s_buffers, 1, 1 if self.p_in_s else warps),
            Ring("P", self.tiles, config.p_buffers, warps, 1),
            Ring("O", self.tiles, 1, 1, warps),
            Ring("factors", self.tiles * self.has_correction, 1, WARPS, WARPS),
        )

    @property
    def smem(self) -> tuple[Region, ...]:
        """Every tile's size is a multiple of 1,024 bytes, the period of the widest swizzle."""
        config, row_bytes = self.config, self.width * ELEMENT_BYTES
        writers = 1 if self.has_correction else self.softmax_warpgroups
        return regions.pack(
            [
                ("K", config.tile_n * row_bytes // self.ctas, config.kv_stages),
                ("V", config.tile_n * row_bytes // self.ctas, config.kv_stages),
                ("Q", ROWS * row_bytes, self.tiles),
                ("P", ROWS * config.tile_n * ELEMENT_BYTES, 0 if self.p_in_tmem else self.tiles * config.p_buffers),
                ("O", WARP * SLAB * ELEMENT_BYTES, WARPS * writers),
                ("factors", ROWS * 4, self.tiles * self.has_correction),
                ("barriers", 16, sum(ring.copies * ring.stages for ring in self.rings)),
                ("tmem address", 16, 1),
                ("tail barrier", 16, int(self.spec.varlen)),
            ]
        )

    def bytes(self, name: str) -> Region:
        return next(region for region in self.smem if region.name == name)

    @property
    def smem_bytes(self) -> int:
        return self.smem[-1].end

    @property
    def max_blocks_per_sm(self) -> int:
        """As far as registers go."""
        return 2 if self.warpgroups == 2 else 1

    @property
    def blocks_per_sm(self) -> int:
        by_smem = SMEM_PER_SM // (self.smem_bytes + SMEM_RESERVED)
        return min(self.max_blocks_per_sm, by_smem, TMEM_COLUMNS // self.tmem_columns)


def make_plan(spec: Spec, knobs: family.Config) -> Plan:
    values: dict[str, Any] = dict(knobs)
    plan = Plan(spec, Config(**values))
    config = plan.config
    if config.schedule == "longest_first" and not spec.causal:
        raise Illegal("schedule: tiles differ in length only under a causal mask", "longest_first with no mask")
    if spec.varlen and config.ctas > 1:
        raise Illegal("packed batch: a block trims its own V", "needs ctas 1")
    if plan.softmax_warpgroups > plan.tiles:
        raise Illegal(
            "thread layout: each softmax warpgroup needs a tile of 128 rows",
            f"{config.thread_layout} with tile_m {config.tile_m}",
        )
    regions.check("tensor memory", "columns", plan.tmem, TMEM_COLUMNS)
    if plan.p_in_s and config.p_buffers != config.s_buffers:
        raise Illegal(
            "tensor memory: P must overlap S, which takes as many P buffers as S buffers",
            f"s_buffers {config.s_buffers}, p_buffers {config.p_buffers}",
        )
    regions.check("shared memory", "bytes", plan.smem, SMEM_PER_BLOCK)
    return plan
