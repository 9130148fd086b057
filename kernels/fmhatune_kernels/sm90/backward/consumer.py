"""A consumer warpgroup's registers, and the operations that `mainloop.py` and `pingpong.py` put in order."""

from collections.abc import Callable
from functools import cache
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.cute.nvgpu.warpgroup import wait_group

from fmhatune_kernels.backward.cta import Step, resident_and_streamed
from fmhatune_kernels.backward.passes import FLOAT_BYTES
from fmhatune_kernels.backward.q_tiles import run_of, vector_at
from fmhatune_kernels.backward.work import Work
from fmhatune_kernels.device.branches import when
from fmhatune_kernels.device.pipeline import Pipeline
from fmhatune_kernels.device.ptx import ptx
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.sm90 import epilogue, fragments
from fmhatune_kernels.sm90.backward.cta import Cta, ds_buffer
from fmhatune_kernels.sm90.backward.gemm import FactorStore, held, make_mma, pin, transposed
from fmhatune_kernels.sm90.fragments import by_rows, column_of, lane_in_row, row_of
from fmhatune_kernels.sm90.plan import MMA_ROWS, WARPGROUP

_ROWS = 2  # of S that a thread holds
_OWN_BARRIER = 1  # the first of a named barrier for each consumer. Barrier 0 is the whole CTA's.
FIRST_FREE_BARRIER = 4

RowValues = Callable[[int, int], Float32]


def sync_consumer(warp: Int32) -> None:
    """Waits for the other three warps of this one's warpgroup."""
    cute.arch.barrier(barrier_id=_OWN_BARRIER + (warp >> 2), number_of_threads=WARPGROUP)


def _own_rows(cta: Cta, region: str, warp: Int32) -> cute.Tensor:
    tiles = cta.tiles(region)
    return cute.local_tile(tiles, (MMA_ROWS, cute.size(tiles, mode=[1])), (warp >> 2, 0, None))


def _release(pipeline: Pipeline, step_number: Int32) -> None:
    cute.arch.sync_warp()  # Every lane may have loaded its LSE or delta from the stage.
    pipeline.consumer_release(step_number)


class Scores:
    """S or dP: the product of a consumer's resident rows with a streamed tile. `kind` is "score" or "value"."""

    def __init__(self, cta: Cta, warp: Int32, kind: str) -> None:
        plan = cta.plan
        self.resident, self.streamed = cta.pipeline(f"resident_{kind}"), cta.pipeline(f"streamed_{kind}")
        self._mma = make_mma(plan, plan.streamed_rows, "smem", OperandMajorMode.K, OperandMajorMode.K)
        self.values = fragments.accumulator(self._mma, MMA_ROWS, plan.streamed_rows)
        self._a = fragments.smem_operand_a(self._mma, _own_rows(cta, f"resident_{kind}", warp))
        self._b = fragments.smem_operand_b(self._mma, cta.tiles(f"streamed_{kind}"))

    def issue(self, item: Int32, step: Step) -> None:
        a = self._a[None, None, None, self.resident.stage(item)]
        b = self._b[None, None, None, self.streamed.stage(step.number)]
        fragments.issue_gemm(self._mma, self.values, a, b, accumulate=Boolean(False))

    def release_resident_after(self, item: Int32, step: Step) -> None:
        """Releases the resident tile if the step is its work tile's last."""
        when(step.is_last, lambda: self.resident.consumer_release(item))


class Gradient:
    """A gradient of the resident rows, and its GEMM: a `factor`, P or dS, times the streamed value or score tile."""

    def __init__(self, cta: Cta, warp: Int32, scores: Scores, factor: str) -> None:
        plan, of_p = cta.plan, factor == "p"
        region, columns = ("streamed_value", plan.hd_v) if of_p else ("streamed_score", plan.hd)
        self._path = plan.config.p_path if of_p else plan.config.ds_path
        self._warp, self._streamed, self._feeds_dq = warp, cta.pipeline(region), plan.adds_to_dq and not of_p
        self._mma = make_mma(plan, columns, self._path, OperandMajorMode.K, OperandMajorMode.MN)
        self.values = fragments.accumulator(self._mma, MMA_ROWS, columns)
        self.factor = cute.make_rmem_tensor_like(scores.values, element_type(plan.spec))
        self._b = fragments.smem_operand_b(self._mma, transposed(cta.tiles(region)))
        if self._path == "smem" or self._feeds_dq:
            self._store = FactorStore(plan, cta.pointer(factor, Int32), warp)
            self._factor_smem = _own_rows(cta, factor, warp)

    def _buffer(self, step_number: Int32) -> Any:
        return ds_buffer(step_number) if self._feeds_dq else 0

    def publish_factor(self, step: Step) -> None:
        """Finishes P or dS in its registers, and copies it to shared memory if a GEMM reads it there."""
        pin(self.factor)
        if self._path == "smem" or self._feeds_dq:
            self._store.store(self.factor, self._buffer(step.number))

    def issue(self, step_number: Int32) -> None:
        if self._path == "smem":
            sync_consumer(self._warp)
            a = fragments.smem_operand_a(self._mma, self._factor_smem)[None, None, None, self._buffer(step_number)]
        else:
            a = fragments.as_operand(self.factor)
        b = self._b[None, None, None, self._streamed.stage(step_number)]
        fragments.issue_gemm(self._mma, self.values, a, b, accumulate=Boolean(True))

    def complete(self, step_number: Int32, later_gemms: int) -> None:
        """Waits for the GEMM, after which so many others were issued, and releases its streamed tile."""
        wait_group(later_gemms)
        self.release(step_number)

    def release(self, step_number: Int32) -> None:
        _release(self._streamed, step_number)


class Consumer:
    """One consumer warpgroup, which has 64 resident rows of each work tile.

    `dp` and `score_gradient`, which is dK or dQ, are None in dV's own pass. `dv` is None in a pass without it.
    """

    def __init__(self, cta: Cta, warp: Int32) -> None:
        """`warp` counts the warps of all consumers."""
        plan = cta.plan
        self.cta, self.plan, self.warp, self.warpgroup = cta, plan, warp, warp >> 2
        self.s = Scores(cta, warp, "score")
        self.dp: Any = Scores(cta, warp, "value") if plan.needs_ds else None
        self.dv: Any = Gradient(cta, warp, self.s, "p") if plan.has_dv else None
        self.score_gradient: Any = Gradient(cta, warp, self.s, "ds") if plan.needs_ds else None
        self.gradients: list[Gradient] = [each for each in (self.dv, self.score_gradient) if each]
        self._first_pair = held(Int32(cta.smem.toint()) + 2 * FLOAT_BYTES * lane_in_row())
        self._of_rows = {name: cute.make_rmem_tensor(_ROWS, Float32) for name in ("lse_log2", "delta")}

    def begin(self, work: Work, item: Int32) -> None:
        """Clears the gradients, and waits for the resident tiles. A work tile with no step has none."""

        def wait() -> None:
            if not self.plan.over_keys:
                self._load_resident_row_values(work)
            for scores in filter(None, (self.s, self.dp)):
                scores.resident.consumer_wait(item)

        for gradient in self.gradients:
            gradient.values.fill(0)
        when(work.tiles > 0, wait)

    def issue_scores(self, item: Int32, step: Step) -> None:
        """Waits for the step's streamed tiles, and issues S and dP."""
        self.s.streamed.consumer_wait(step.number)
        self.s.issue(item, step)
        self.cta.pipeline("streamed_value").consumer_wait(step.number)
        if self.dp:
            self.dp.issue(item, step)

    def make_factors(self, work: Work, step: Step, meanwhile: Callable[[], None] | None = None) -> None:
        """Turns S and dP into P and dS as they complete. A streamed tile that no gradient's GEMM reads is released.

        `meanwhile` is called while S is still under way.
        """
        lse_log2 = self._row_values("lse_log2", self.s, step, early_pairs=self.plan.early_pairs)
        if meanwhile:
            meanwhile()
        wait_group(1 if self.dp else 0)
        self.cta.params.scaling.apply_softcap(self.s.values)
        self._mask(work, step)
        self._exponentiate(lse_log2)
        if self.dp:
            wait_group(0)
            self._compute_ds(step)
        if len(self.gradients) == 1:
            if self.plan.over_keys:
                # An arrival can overtake a load of the LSE or delta, which TMA would then overwrite. Other releases
                # follow a GEMM that needed those values.
                cute.arch.fence_proxy("async.shared", space="cta")
            _release((self.dp or self.s).streamed, step.number)
        for gradient in self.gradients:
            gradient.publish_factor(step)

    def _first_row(self, work: Work) -> Int32:
        return work.at.row + self.warpgroup * MMA_ROWS

    def _load_resident_row_values(self, work: Work) -> None:
        """In dQ's pass, loads the LSE and delta of this thread's rows. Rows past the end get the last row's."""
        q_tiles, at = self.cta.q_tiles, work.at
        for name, values in self._of_rows.items():
            run = run_of(getattr(self.cta.params, name), q_tiles.first_number(at.batch, at.head), q_tiles.tile_m)
            for index in range(_ROWS):
                row = cutlass.min(self._first_row(work) + row_of(index), work.band.rows - 1)
                values[index] = cute.make_tensor(run + row, 1)[0]

    def _row_values(self, name: str, scores: Scores, step: Step, early_pairs: int = 0) -> RowValues:
        """The LSE or delta that goes with each (row, column) of the thread's S. Over keys, a query is a column.

        A load from shared memory waits long behind the GEMMs' operands, so `early_pairs` of columns are loaded at once.
        The others are loaded where they are first used, since they would take more registers than there are.
        """
        if not self.plan.over_keys:
            return lambda row, column: self._of_rows[name][row]
        rows = self.plan.streamed_rows
        address = self._first_pair + scores.streamed.stage(step.number) * (rows * FLOAT_BYTES)

        @cache
        def pair(index: int) -> list[Float32]:
            offset = self.plan.smem_offsets[name] + 8 * FLOAT_BYTES * index
            return ptx(f"ld.volatile.shared.v2.f32 {{$0, $1}}, [$2+{offset}];", [Float32, Float32], address)

        for index in range(early_pairs):
            pair(index)
        return lambda row, column: pair(column // 2)[column % 2]

    def _mask(self, work: Work, step: Step) -> None:
        """Sets the masked scores to -inf, in a step that has any. A Q tile's rows past the end need no mask."""
        band, over_keys = work.band, self.plan.over_keys
        first_row, first_column = self._first_row(work), step.tile * self.plan.streamed_rows
        last_row, end_column = first_row + MMA_ROWS - 1, first_column + self.plan.streamed_rows
        cut = last_row >= band.rows if over_keys else end_column > band.columns
        if band.low is not None:
            cut |= first_column < last_row + band.low
        if band.high is not None:
            cut |= end_column - 1 > first_row + band.high

        def apply() -> None:
            scores, own_column = by_rows(self.s.values), first_column + 2 * lane_in_row()
            for index in range(_ROWS):
                row = first_row + row_of(index)
                begin = band.column_begin(row)
                if over_keys:
                    begin = Int32(cutlass.select_(row < band.rows, begin, end_column))
                for column in range(cute.size(scores, mode=[1])):
                    seen = Boolean(True)
                    if over_keys or band.low is not None:
                        seen &= begin - own_column <= column_of(column)
                    if not over_keys or band.high is not None:
                        seen &= band.column_end(row) - own_column > column_of(column)
                    scores[index, column] = Float32(cutlass.select_(seen, scores[index, column], -Float32.inf))

        when(cut, apply)

    def _exponentiate(self, lse_log2: RowValues) -> None:
        """Turns S into P. Under a soft cap, P is rounded for dV at once, and S becomes P times the cap's slope."""
        scores, scaling = by_rows(self.s.values), self.cta.params.scaling
        p = cute.make_rmem_tensor_like(self.s.values)
        for column in range(cute.size(scores, mode=[1])):
            for row in range(_ROWS):
                score = scores[row, column]
                weight = cute.math.exp2(score * scaling.scale_log2 - lse_log2(row, column), fastmath=True)
                by_rows(p)[row, column] = weight
                # A masked score is -inf, and its slope must still be a number.
                slope = cute.arch.fmax(1.0 - score * score, 0.0) if self.plan.spec.softcap else None
                scores[row, column] = weight if slope is None else weight * slope
        if self.dv:
            fragments.convert(p, self.dv.factor)

    def _compute_ds(self, step: Step) -> None:
        p, dp = by_rows(self.s.values), by_rows(self.dp.values)
        delta = self._row_values("delta", self.dp, step)
        for column in range(cute.size(p, mode=[1])):
            for row in range(_ROWS):
                dp[row, column] = p[row, column] * (dp[row, column] - delta(row, column))
        fragments.convert(self.dp.values, self.score_gradient.factor)

    def store(self, work: Work) -> None:
        """Stores the work tile's gradients from the registers."""
        params = self.cta.params
        resident, _ = resident_and_streamed(self.plan, params.seqlens)
        at, end = resident.in_tensor(work.at._replace(row=self._first_row(work)))
        if self.score_gradient:
            self.score_gradient.values.store(self.score_gradient.values.load() * params.scale)
        for gradient, target in ((self.dv, params.dv), (self.score_gradient, params.score_gradient)):
            if gradient:
                store = _store_floats if target.element_type is Float32 else epilogue.store_output
                store(target, at, end, gradient.values)


def _store_floats(output: cute.Tensor, at: Any, end: Int32, fragment: cute.Tensor) -> None:
    """Stores a warpgroup's rows in float32, but for those from row `end` on and the padding columns."""

    def store_row(index: int) -> None:
        start = output[at.batch, at.row + row_of(index), at.head, None].iterator
        for group in range(output.shape[3] // 8):
            pair = vector_at(fragment.iterator, 2 * group + index, 2)
            vector_at(start, 4 * group + lane_in_row(), 2).store(pair.load())

    for index in range(_ROWS):
        when(at.row + row_of(index) < end, lambda index=index: store_row(index))
