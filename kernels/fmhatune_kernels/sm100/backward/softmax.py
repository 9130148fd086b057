"""The softmax warps, which turn S into P and then dP into dS. Each warpgroup takes its own columns of all 128 rows."""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.arch import fma_packed_f32x2, mul_packed_f32x2, sub_packed_f32x2

from fmhatune_kernels.backward.cta import Step
from fmhatune_kernels.backward.passes import FLOAT_BYTES
from fmhatune_kernels.backward.q_tiles import run_of
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device import ptx
from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.softmax import exp2
from fmhatune_kernels.sm100.backward import epilogue, fragments
from fmhatune_kernels.sm100.backward.cta import Cta
from fmhatune_kernels.sm100.backward.fragments import GROUP, THREAD_ROWS, Group, Pair
from fmhatune_kernels.sm100.backward.gemm import factor_pitch
from fmhatune_kernels.sm100.backward.load import row_values_offset
from fmhatune_kernels.sm100.pipeline import fence_smem_for_gemm
from fmhatune_kernels.sm100.plan import CHUNK, WARP
from fmhatune_kernels.sm100.row_copy import as_tensor, wait_for_tmem_stores


class _Softmax:
    """One softmax thread. `warp` counts within its warpgroup."""

    def __init__(self, cta: Cta, warpgroup: Int32, warp: Int32) -> None:
        plan = cta.plan
        self._cta, self._plan, self._warpgroup, self._warp = cta, plan, warpgroup, warp
        self._first_column, self._groups = warpgroup * plan.own_columns, plan.own_columns // GROUP
        size = (CHUNK if plan.own_columns % CHUNK == 0 else CHUNK // 2) // GROUP
        self._chunks = [range(first, first + size) for first in range(0, self._groups, size)]
        self._of_rows = {name: cute.make_rmem_tensor(THREAD_ROWS, Float32) for name in ("lse_log2", "delta")}

    def _tmem(self, region: str, column: Int32) -> Int32:
        return self._cta.tmem_address(region) + fragments.lanes_of(self._warp) + column

    def _row(self, work: Work, index: int) -> Int32:
        return work.at.row + self._warp * WARP + fragments.first_row() + index * 8

    def load_resident_row_values(self, work: Work) -> None:
        """In dQ's pass, loads the LSE and delta of this thread's rows. Rows past the end get the last row's."""
        q_tiles = self._cta.q_tiles
        first_tile = q_tiles.first_number(work.at.batch, work.at.head)
        for name, values in self._of_rows.items():
            run = run_of(getattr(self._cta.params, name), first_tile, q_tiles.tile_m)
            for index in range(THREAD_ROWS):
                values[index] = cute.make_tensor(run + cutlass.min(self._row(work, index), work.band.rows - 1), 1)[0]

    def _row_values(self, name: str, step: Step) -> list[Group]:
        """The LSE or the delta that goes with each of the thread's scores. Over keys, a query is a column."""
        if not self._plan.over_keys:
            return [[(self._of_rows[name][row],) * 2 for row in range(THREAD_ROWS)]] * self._groups
        first = row_values_offset(self._cta, name, step) + self._first_column + fragments.first_column()
        address = self._cta.smem_address("row_values") + first * FLOAT_BYTES
        pairs = [ptx.load("shared", address + group * GROUP * FLOAT_BYTES, Float32, 2) for group in range(self._groups)]
        return [[(low, high)] * THREAD_ROWS for low, high in pairs]

    def _mask(self, scores: cute.Tensor, work: Work, step: Step) -> None:
        """Sets the masked scores to -inf, in a warp that has any. A Q tile's rows past the end need no mask."""
        band, over_keys = work.band, self._plan.over_keys
        top, left = work.at.row + self._warp * WARP, step.tile * self._plan.streamed_rows + self._first_column
        bottom, right = top + WARP - 1, left + self._plan.own_columns - 1
        cut = bottom >= band.rows if over_keys else right >= band.columns
        if band.low is not None:
            cut |= left < bottom + band.low
        if band.high is not None:
            cut |= right > top + band.high

        def mask_row(index: int) -> None:
            # All from the step's origin, so that no row's limits are kept in registers from step to step.
            origin = left + fragments.first_column()
            diagonal = self._row(work, 0) - origin + index * 8
            begin, end = Int32(0) if band.low is None else diagonal + band.low, band.columns - origin
            if band.high is not None:
                end = cutlass.min(end, diagonal + band.high + 1)
            if over_keys:
                begin = Int32(cutlass.select_(self._row(work, index) < band.rows, begin, self._plan.own_columns))
            for group in range(self._groups):
                for side in range(2):
                    column, seen = group * GROUP + side, Boolean(True)
                    if over_keys or band.low is not None:
                        seen &= begin <= column
                    if not over_keys or band.high is not None:
                        seen &= end > column
                    at = side, index, group
                    scores[at] = Float32(cutlass.select_(seen, scores[at], -Float32.inf))

        def mask_rows() -> None:
            for index in range(THREAD_ROWS):
                mask_row(index)

        when(cut, mask_rows)

    def _load_scores(self, work: Work, step: Step) -> list[Group]:
        """Waits for S, and loads, caps and masks it."""
        pipeline = self._cta.pipeline("s")
        pipeline.consumer_wait(step.number)
        loaded = fragments.load_tmem(self._tmem("s", self._first_column), self._plan.own_columns)
        if self._cta.is_released("s"):
            pipeline.consumer_release(step.number)
        flat = as_tensor([score for group in loaded for pair in group for score in pair])
        self._cta.params.scaling.apply_softcap(flat)
        scores = cute.make_tensor(flat.iterator, (2, THREAD_ROWS, self._groups))
        self._mask(scores, work, step)
        return [
            [(scores[0, row, group], scores[1, row, group]) for row in range(THREAD_ROWS)]
            for group in range(self._groups)
        ]

    def _exponentiate(self, scores: Pair, lse_log2: Pair) -> Pair:
        scale_log2 = self._cta.params.scaling.scale_log2
        low, high = fma_packed_f32x2(scores, (scale_log2, scale_log2), (-lse_log2[0], -lse_log2[1]))
        return exp2(low), exp2(high)

    def _times_slope(self, p: Pair, scores: Pair) -> Pair:
        """P times the slope of the soft cap, if there is one. A masked score is -inf, whose slope must be a number."""
        if not self._plan.spec.softcap:
            return p
        low, high = (cute.arch.fmax(1.0 - score * score, 0.0) for score in scores)
        return p[0] * low, p[1] * high

    def _destinations(self, factor: str) -> tuple[bool, bool]:
        """Whether P or dS goes to tensor memory, and whether it goes to shared memory."""
        plan = self._plan
        return (not plan.p_in_smem, plan.p_in_smem) if factor == "p" else (plan.ds_in_dp, plan.ds_in_smem)

    def _store(self, factor: str, step: Step, chunk: range, values: Sequence[Group]) -> None:
        """Rounds and stores a chunk of P or dS. Its buffer is acquired only just before the first store."""
        to_tmem, to_smem = self._destinations(factor)
        rounded = [fragments.rounded(self._plan.spec.dtype, group) for group in values]
        if chunk.start == 0 and self._cta.is_released(factor):
            self._cta.pipeline(factor).producer_acquire(step.number)
        if to_tmem:
            column = self._warpgroup * factor_pitch(self._plan, factor) + chunk.start * GROUP // 2
            fragments.store_tmem(self._tmem(factor, column), rounded)
        if to_smem:
            for index in range(0, len(chunk), 2):
                offset = fragments.smem_offset(self._warp, self._first_column + chunk[index] * GROUP)
                fragments.store_smem(self._cta.tile_address(factor, step.number) + offset, rounded[index : index + 2])

    def _commit(self, factor: str, step: Step) -> None:
        to_tmem, to_smem = self._destinations(factor)
        if to_tmem:
            wait_for_tmem_stores()
        if to_smem:
            fence_smem_for_gemm(ctas=1)
        self._cta.pipeline(factor).producer_commit(step.number)

    def _make_p(self, work: Work, step: Step) -> list[Group]:
        """Hands P to the dV GEMM, if the pass has one. Returns the factor that takes dP less delta to dS."""
        lse_log2 = self._row_values("lse_log2", step)
        scores, factors = self._load_scores(work, step), []
        for chunk in self._chunks:
            p = [list(map(self._exponentiate, scores[group], lse_log2[group])) for group in chunk]
            factors += [list(map(self._times_slope, each, scores[group])) for each, group in zip(p, chunk, strict=True)]
            if self._plan.has_dv:
                self._store("p", step, chunk, p)
        if self._plan.has_dv:
            self._commit("p", step)
        return factors

    def _make_ds(self, step: Step, factors: Sequence[Group]) -> None:
        delta = self._row_values("delta", step)
        self._cta.pipeline("dp").consumer_wait(step.number)
        for chunk in self._chunks:
            dp = fragments.load_tmem(self._tmem("dp", self._first_column + chunk.start * GROUP), len(chunk) * GROUP)
            ds = [
                list(map(mul_packed_f32x2, factors[group], map(sub_packed_f32x2, each, delta[group])))
                for each, group in zip(dp, chunk, strict=True)
            ]
            self._store("ds", step, chunk, ds)
        self._commit("ds", step)

    def take_step(self, work: Work, step: Step) -> None:
        if self._plan.over_keys:
            self._cta.pipeline("row_values").consumer_wait(step.number)
        factors = self._make_p(work, step)
        if self._plan.needs_ds:
            self._make_ds(step, factors)
        if self._plan.over_keys:
            # Not before the stores that needed the LSE and delta: an arrival can overtake a load whose value is unused.
            self._cta.pipeline("row_values").consumer_release(step.number)


def run_softmax_warps(cta: Cta, warpgroup: Int32, warp: Int32) -> None:
    softmax = _Softmax(cta, warpgroup, warp)

    def take_work_tile(work: Work, first_step: Int32, work_item: Int32) -> None:
        if not cta.plan.over_keys:
            when(work.tiles > 0, lambda: softmax.load_resident_row_values(work))
        cta.for_each_step(work, first_step, lambda step: softmax.take_step(work, step))
        epilogue.store_gradients(cta, warpgroup, warp, work, work_item)

    steps, _ = cta.for_each_work_tile(take_work_tile)
    for factor in filter(cta.is_released, ("p", "ds")):
        cta.pipeline(factor).producer_tail(steps)
