"""Every size that the Blackwell backward kernels use, the order of their GEMMs, and whether the hardware has room."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fmhatune_kernels import family
from fmhatune_kernels.backward.passes import FLOAT_BYTES, BasePass, Stages, gradients_by_pass
from fmhatune_kernels.backward.workspace import Workspace
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100.backward.config import LAYOUTS, Config
from fmhatune_kernels.sm100.plan import CHUNK, ELEMENT_BYTES, ROWS, SMEM_PER_CTA, TMEM_COLUMNS, WARPS

PANEL = 64  # the 16-bit columns of one swizzled row. A tile in shared memory is panels of so many, end to end.
DQ_STAGING_BUFFERS = 2  # of each dQ warp, with `CHUNK` columns each
_ROW_VALUE_STAGES = 2
_BARRIER_BYTES = 512
_LARGEST_DQ = 128  # columns, which a dQ thread holds all at once


class PipelineShape(NamedTuple):
    """A pipeline's stages, and the arrivals that make one full and empty. It has none of the last if nobody waits."""

    stages: int
    full_arrivals: int
    empty_arrivals: int


class Registers(NamedTuple):
    """The registers of a thread at launch, and then in each role."""

    launch: int
    softmax: int
    dq: int
    issue: int = 56


def _padded(columns: int) -> int:
    return -(-columns // PANEL) * PANEL


def _offsets(sizes: dict[str, int]) -> dict[str, int]:
    return dict(zip([*sizes, "end"], itertools.accumulate(sizes.values(), initial=0), strict=True))


@dataclass(frozen=True)
class Pass(BasePass):
    """A pass on Blackwell. Its GEMMs are named by their results, and "score_gradient" is dK, or dQ in dQ's own pass."""

    config: Config
    resident_rows = ROWS

    @property
    def hd(self) -> int:
        return _padded(self.spec.hd)

    @property
    def hd_v(self) -> int:
        return _padded(self.spec.head_size_v)

    @property
    def softmax_warpgroups(self) -> int:
        return LAYOUTS[self.config.thread_layout]

    @property
    def warpgroups(self) -> int:
        """The softmax warpgroups, then one that adds to dQ if the pass does, and one that issues loads and GEMMs."""
        return self.softmax_warpgroups + self.adds_to_dq + 1

    @property
    def threads(self) -> int:
        return self.warpgroups * ROWS

    @property
    def own_columns(self) -> int:
        """The columns of S and of dP that one softmax warpgroup takes."""
        return self.streamed_rows // self.softmax_warpgroups

    @property
    def dq_columns(self) -> int:
        """The columns of a step's part of dQ, in tensor memory."""
        return (self.streamed_rows if self.config.dq_transposed else self.hd) * self.adds_to_dq

    @property
    def registers(self) -> Registers | None:
        """None for two warpgroups, where every thread can have all that it wants."""
        if self.warpgroups == 4:
            return Registers(128, 152, 152) if self.dq_columns > 64 else Registers(128, 176, 104)
        return Registers(168, 224, 224) if self.warpgroups == 3 else None

    @property
    def p_in_smem(self) -> bool:
        return self.has_dv and self.config.p_path == "smem"

    @property
    def ds_in_dp(self) -> bool:
        """Whether dS overwrites dP in tensor memory, where the GEMM of the score gradient reads it."""
        return self.needs_ds and self.config.ds_path == "tmem"

    @property
    def ds_in_smem(self) -> bool:
        """Whether dS goes to shared memory. For a step's part of dQ it must, since that GEMM transposes it."""
        return self.adds_to_dq or (self.needs_ds and not self.ds_in_dp)

    @cached_property
    def tmem_offsets(self) -> dict[str, int]:
        """The first column of each region. dQ and then P get their own if there is room."""
        sizes = {
            "dv": self.hd_v * self.has_dv,
            "score_gradient": self.hd * self.needs_ds,
            "s": self.streamed_rows,
            "dp": self.streamed_rows * self.needs_ds,
        }
        p_columns = self.streamed_rows // 2 * (self.has_dv and not self.p_in_smem)
        for name, columns in (("dq", self.dq_columns), ("p", p_columns)):
            if columns and sum(sizes.values()) + columns <= TMEM_COLUMNS:
                sizes[name] = columns
        if "dq" not in sizes:
            sizes["dp"] = max(sizes["dp"], self.dq_columns)
        offsets = _offsets(sizes)
        return {"dq": offsets["dp"], "p": offsets["s"], "ds": offsets["dp"], **offsets}

    @property
    def p_in_s(self) -> bool:
        return self.has_dv and not self.p_in_smem and self.tmem_offsets["p"] == self.tmem_offsets["s"]

    @property
    def dq_in_dp(self) -> bool:
        return self.adds_to_dq and self.tmem_offsets["dq"] == self.tmem_offsets["dp"]

    @property
    def tmem_columns(self) -> int:
        """The allocation, which must be a power of two."""
        return 1 << (self.tmem_offsets["end"] - 1).bit_length()

    @property
    def gemms_ahead(self) -> tuple[str, ...]:
        """The GEMMs that are issued during the step before their own, so that the softmax need not wait for them."""
        return ("s", "dp") if self.needs_ds and not self.dq_in_dp else ("s",)

    @property
    def gemm_order(self) -> tuple[str, ...]:
        """The GEMMs in the order of their issue. One that overwrites an operand follows the one that reads it."""
        with_p = ("dv", "s") if self.p_in_s else ("s", "dv")
        if self.dq_in_dp:
            order = ("dp", *with_p, *(("score_gradient", "dq") if self.ds_in_dp else ("dq", "score_gradient")))
        else:
            order = (*with_p, "score_gradient", "dp", "dq")
        wanted = {"dv": self.has_dv, "dp": self.needs_ds, "score_gradient": self.needs_ds, "dq": self.adds_to_dq}
        return tuple(name for name in order if wanted.get(name, True))

    def tile_shape(self, region: str) -> tuple[int, int]:
        """The rows and the padded columns of one stage of a region of 16-bit tiles."""
        if region in ("p", "ds"):
            return ROWS, _padded(self.streamed_rows)
        side, kind = region.split("_")
        return ROWS if side == "resident" else self.streamed_rows, self.hd if kind == "score" else self.hd_v

    def tile_bytes(self, region: str) -> int:
        rows, columns = self.tile_shape(region)
        return rows * columns * ELEMENT_BYTES

    def _smem_sizes(self, stages: Stages, ds_buffers: int) -> dict[str, int]:
        """The bytes of each region of shared memory, in order. Tiles are multiples of 1,024, a swizzle's period."""
        tiles = {**stages._asdict(), "ds": ds_buffers * self.ds_in_smem, "p": self.p_in_smem}
        stages_dq = self.adds_to_dq and self.config.dq_path == "tma"
        return {
            **{region: count * self.tile_bytes(region) for region, count in tiles.items()},
            "dq": DQ_STAGING_BUFFERS * ROWS * CHUNK * FLOAT_BYTES * stages_dq,
            "row_values": _ROW_VALUE_STAGES * 2 * self.streamed_rows * FLOAT_BYTES * self.over_keys,
            "barriers": _BARRIER_BYTES,
        }

    @cached_property
    def _buffers(self) -> tuple[Stages, int]:
        """The stages and the buffers for dS: the first of these wishes for which there is room.

        A second stage lets a persistent CTA load its next work tile's K or Q while it still works with this one's.
        """
        stages, value, resident = self.config.stages, int(self.needs_ds), 1 + self.persistent
        wishes = [
            (Stages(resident, value, stages, stages), 2),
            (Stages(resident, value, stages, stages), 1),
            (Stages(1, value, stages, stages), 1),
            (Stages(1, value, stages, stages - 1), 1),
        ]
        return next((wish for wish in wishes if sum(self._smem_sizes(*wish).values()) <= SMEM_PER_CTA), wishes[-1])

    @property
    def stages(self) -> Stages:
        return self._buffers[0]

    @cached_property
    def smem_offsets(self) -> dict[str, int]:
        return _offsets(self._smem_sizes(*self._buffers))

    @property
    def smem_bytes(self) -> int:
        return self.smem_offsets["end"]

    @cached_property
    def pipelines(self) -> dict[str, PipelineShape]:
        """The pass's pipelines, in the order of their barriers.

        Some need no empty barrier, because another signal already says as much: a GEMM that has waited for P or dS
        knows that the softmax warps have read the S or dP that it came from, and the last work tile's gradients.
        """
        warps, ds_buffers = WARPS * self.softmax_warpgroups, self._buffers[1] if self.ds_in_smem else 1
        shapes = {
            **{region: PipelineShape(stages, 1, 1) for region, stages in self.stages._asdict().items()},
            "row_values": PipelineShape(_ROW_VALUE_STAGES * self.over_keys, 1, warps),
            "s": PipelineShape(1, 1, 0 if self.p_in_s else warps),
            "dp": PipelineShape(self.needs_ds, 1, 0),
            "p": PipelineShape(self.has_dv, warps, not self.p_in_s),
            "ds": PipelineShape(ds_buffers * self.needs_ds, warps, self.ds_in_smem),
            "dq": PipelineShape(self.adds_to_dq, 1, WARPS),
            "dv": PipelineShape(self.has_dv, 1, 0),
            "score_gradient": PipelineShape(self.needs_ds, 1, 0),
            "completed": PipelineShape(self.config.mma_order == "awaited", 1, 0),
        }
        return {name: PipelineShape(*map(int, shape)) for name, shape in shapes.items() if shape.stages}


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
        return max(each.tmem_columns for each in self.passes)


def _check_dq(spec: Spec, config: Config) -> None:
    own_pass, hd = config.dq_path == "pass", _padded(spec.hd)
    if own_pass != (config.dq_tile_n > 0) or (own_pass and config.dq_transposed):
        raise Illegal("dQ: dq_tile_n is for its own pass, and dq_transposed for the other paths", config.dq_path)
    if own_pass:
        return
    if spec.deterministic:
        raise Illegal("deterministic: CTAs add to dQ in any order", "needs dq_path pass")
    rows, columns = (hd, config.tile_m) if config.dq_transposed else (config.tile_m, hd)
    if rows != ROWS or columns % PANEL:
        raise Illegal("MMA shape: a step's dQ needs 128 rows and a multiple of 64 columns", f"{rows} x {columns}")
    if columns > _LARGEST_DQ:
        raise Illegal("registers: a row of dQ does not fit a thread", f"{columns} of {_LARGEST_DQ} columns")


def _check_resources(each: Pass) -> None:
    which, columns = f"the pass for {', '.join(each.gradients)}", each.tmem_offsets["end"]
    if columns > TMEM_COLUMNS:
        raise Illegal(
            "tensor memory: the accumulators do not fit", f"{which} needs {columns} of {TMEM_COLUMNS} columns"
        )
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
    if plan.config.mma_order == "assumed" and not any(each.p_in_s or each.ds_in_dp for each in plan.passes):
        raise Illegal("mma_order: no GEMM overwrites P or dS, so there is no order to assume", "needs awaited")
    return plan
