"""What a decode config takes of an SM, and whether it fits. This is the one source of sizes, and needs no DSL."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fmhatune_kernels.decode.config import Config
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.signature import Argument, Signature

CHUNK = 16  # bytes that a thread copies at once, and that are a row of one of ldmatrix's matrices
LINE = 8  # chunks in the 128 bytes over which a row is swizzled
MMA_ROWS = 16
FLOATS = 4  # in a vector of a partial O
STATISTICS = 4  # floats after each row of a partial O: its maximum, its sum, and padding

# Hopper and Blackwell have the same of each.
_SM_SMEM_BYTES, _RESERVED_SMEM_BYTES = 233_472, 1024
_SM_REGISTERS, _MOST_REGISTERS = 65_536, 255
_OTHER_REGISTERS = 36  # addresses, row statistics and operands in flight


@dataclass(frozen=True)
class Plan:
    """A stage has a row for each key: the key's chunks, then the value's, padded to whole lines.

    Shared memory holds the stages, then each computing warp's partial O, and then the mbarriers.
    """

    spec: Spec
    config: Config
    tmem_columns: int = 0

    @property
    def chunk_elements(self) -> int:
        return CHUNK if self.spec.kv_dtype else CHUNK // 2

    @property
    def gemm_dtype(self) -> str:
        """e4m3 converts to fp16 in one instruction, and to bf16 in several."""
        return "fp16" if self.spec.kv_dtype else self.spec.dtype

    def _chunks(self, head_size: int) -> int:
        return 2 * math.ceil(head_size / self.chunk_elements / 2)  # ldmatrix takes them in pairs

    @property
    def k_chunks(self) -> int:
        return self._chunks(self.spec.hd)

    @property
    def v_chunks(self) -> int:
        return self._chunks(self.spec.head_size_v)

    @property
    def lines(self) -> int:
        return math.ceil((self.k_chunks + self.v_chunks) / LINE)

    @property
    def row_bytes(self) -> int:
        return self.lines * LINE * CHUNK

    @property
    def stage_bytes(self) -> int:
        return self.config.tile_n * self.row_bytes

    @property
    def warp_rows(self) -> int:
        return min(self.config.tile_m, MMA_ROWS)

    @property
    def key_warps(self) -> int:
        """The warps that have the same rows, and share a KV tile's keys."""
        return self.config.warps * self.warp_rows // self.config.tile_m

    @property
    def warp_keys(self) -> int:
        return self.config.tile_n // self.key_warps

    @property
    def partial_floats(self) -> int:
        """Of a row of a partial O in shared memory."""
        return self.v_chunks * self.chunk_elements + STATISTICS

    @property
    def piece_vectors(self) -> int:
        """The vectors of a row of O that a thread finishes together. More rows take more, to share the row's sums."""
        return math.gcd(self.config.tile_m // 8, 4, self.spec.head_size_v // FLOATS)

    @property
    def row_pieces(self) -> int:
        return self.spec.head_size_v // FLOATS // self.piece_vectors

    @property
    def combine_warps(self) -> int:
        """Of a CTA of the second launch: about enough that two splits are combined in one turn."""
        return 4 if self.config.tile_m <= MMA_ROWS else 8

    @property
    def partials_offset(self) -> int:
        return self.config.stages * self.stage_bytes

    @property
    def barriers_offset(self) -> int:
        return self.partials_offset + 4 * self.config.warps * self.warp_rows * self.partial_floats

    @property
    def ticket_offset(self) -> int:
        """Of the word that tells a CTA's warps how many splits ended before theirs."""
        return self.barriers_offset + 2 * 8 * self.config.stages

    @property
    def smem_bytes(self) -> int:
        return self.ticket_offset + CHUNK

    @property
    def threads(self) -> int:
        return 32 * (self.config.warps + self.config.loaders)

    @property
    def registers(self) -> int:
        """Roughly what a computing thread needs: its share of O, Q, S and P."""
        floats = self.v_chunks * self.chunk_elements + (self.k_chunks * self.chunk_elements + 3 * self.warp_keys) // 2
        return self.warp_rows * floats // 32 + _OTHER_REGISTERS

    @property
    def register_limit(self) -> int:
        warps_per_scheduler = math.ceil(self.threads / 32 * self.config.ctas_per_sm / 4)
        return min(_SM_REGISTERS // (4 * 32 * warps_per_scheduler) // 8 * 8, _MOST_REGISTERS)


def make_plan(spec: Spec, knobs: Mapping[str, Any]) -> Plan:
    config = Config(**knobs)
    plan = Plan(spec, config)
    if config.tile_m < MMA_ROWS and not config.swap:
        raise Illegal("fewer than 16 rows need swapped operands", f"tile_m {config.tile_m}")
    if config.tile_m > config.warps * MMA_ROWS:
        raise Illegal("a warp takes at most 16 rows", f"{config.tile_m} rows for {config.warps} warps")
    if not 16 <= plan.warp_keys <= 64:
        raise Illegal("a warp takes 16 to 64 keys of a KV tile", f"{plan.warp_keys} keys")
    if config.tile_n > 64 * config.loaders:
        raise Illegal("a loading warp takes at most 64 keys of a KV tile", f"{config.tile_n // config.loaders} keys")
    if plan.smem_bytes > (room := _SM_SMEM_BYTES // config.ctas_per_sm - _RESERVED_SMEM_BYTES):
        raise Illegal("too much shared memory", f"{plan.smem_bytes} bytes, over {room}")
    if plan.registers > plan.register_limit:
        raise Illegal("too many registers", f"about {plan.registers}, over {plan.register_limit}")
    return plan


def workspace(plan: Plan) -> Signature:
    """Each CTA has room for two partial results, since only its first and last work tiles can be split."""
    config, columns = plan.config, plan.spec.head_size_v + STATISTICS
    rows = config.ctas_per_sm * 2 * config.tile_m
    partials = Argument("partials", "workspace", "float32", ("sm_count", rows, columns), aligned=True)
    counters = Argument("counters", "workspace", "int32", ("sm_count", config.ctas_per_sm))
    return (partials, counters) if config.combine == "last" else (partials,)
