"""One step of a softmax thread: it reads its row of S from tensor memory, and writes its row of P."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from fmhatune_kernels.device.branches import either, for_each, when
from fmhatune_kernels.sm100 import correction, row_copy
from fmhatune_kernels.sm100.cta import Cta, Thread
from fmhatune_kernels.sm100.exponentials import Chunk, Exponentials
from fmhatune_kernels.sm100.gemm import as_matrix
from fmhatune_kernels.sm100.online_softmax import RowSoftmax, masked, maximum
from fmhatune_kernels.sm100.pipeline import fence_smem_for_gemm
from fmhatune_kernels.sm100.plan import CHUNK


class Row(NamedTuple):
    """A thread's row of one Q stage, with the keys that it sees. `key_begin` is None with no window."""

    q_stage: Any
    softmax: RowSoftmax
    key_end: Int32
    key_begin: Any


class SoftmaxStep:
    """Step `number` of a CTA, for one row. `first_key` is that of the KV tile, or None if the step needs no mask."""

    def __init__(self, cta: Cta, thread: Thread, row: Row, number: Int32, first_key: Int32 | None = None) -> None:
        self._cta, self._plan, self._thread, self._row = cta, cta.plan, thread, row
        self._number, self._first_key = number, first_key
        self._smem_row = None if cta.plan.p_in_tmem else thread.row
        self._s_pipeline = cta.pipeline("S", row.q_stage)
        self._chunks = range(cta.plan.config.tile_n // CHUNK)
        self._parts = [self._chunks[part.start // CHUNK : part.stop // CHUNK] for part in cta.plan.p_parts]

    def _load(self, chunks: Sequence[Any]) -> list[Chunk]:
        """Loads some chunks of this thread's row of S, and caps and masks them."""
        s = as_matrix(self._cta.s(self._row.q_stage, self._number))
        loaded = [row_copy.load_tmem(s, self._thread.warp, chunk, CHUNK) for chunk in chunks]
        row_copy.wait_for_tmem_loads()
        for values in loaded:
            self._cta.params.scaling.apply_softcap(values)
        scores: list[Chunk] = [row_copy.as_list(values) for values in loaded]
        return scores if self._first_key is None else self._masked(scores, chunks)

    def _masked(self, scores: list[Chunk], chunks: Sequence[Any]) -> list[Chunk]:
        """The scores under the mask. A warp that sees the whole KV tile skips the work."""
        end = self._row.key_end - self._first_key
        begin = None if self._row.key_begin is None else self._row.key_begin - self._first_key
        results = [row_copy.as_tensor(values) for values in scores]

        def mask() -> None:
            for chunk, values, result in zip(chunks, scores, results, strict=True):
                limits = (None if limit is None else limit - chunk * CHUNK for limit in (begin, end))
                for column, value in enumerate(masked(values, *limits)):
                    result[column] = value

        cut = end < self._plan.config.tile_n
        when(cute.arch.vote_any_sync(cut if begin is None else cut | (begin > 0)), mask)
        return [row_copy.as_list(result) for result in results]

    def _release_s(self) -> None:
        if not self._plan.p_in_s:
            self._s_pipeline.consumer_release(self._number)

    def _acquire_p(self, part: int) -> None:
        if self._plan.releases_p:
            self._cta.p_pipeline(self._row.q_stage, part).producer_acquire(self._number)

    def _store_p(self, chunk: Any, values: Chunk, acquire: bool = False) -> None:
        """Rounds and stores a chunk. A buffer that is to be acquired is acquired only just before the store."""
        p = as_matrix(self._cta.p(self._row.q_stage, self._number))
        rounded = row_copy.converted(row_copy.as_tensor(values), p.element_type)
        if acquire:
            self._acquire_p(0)
        if self._plan.p_in_tmem:
            row_copy.store_tmem(p, self._thread.warp, chunk, rounded)
        else:
            row_copy.store_smem(p, self._smem_row, chunk, rounded)

    def _write_p(self, chunk: int, scores: Chunk, exponentials: Exponentials) -> None:
        self._store_p(chunk, exponentials.of_chunk(scores), acquire=chunk == 0)

    def _write_p_slowly(self, chunk: Any, scores: Chunk) -> None:
        exponentials = self._row.softmax.exponentials()
        self._store_p(chunk, exponentials.of_chunk_slowly(scores))
        self._row.softmax.add_to_row_sum(exponentials.total())

    def _commit_p(self, part: int) -> None:
        """Signals a part of P, and acquires the buffer of the next."""
        if self._plan.p_in_tmem:
            row_copy.wait_for_tmem_stores()
        else:
            fence_smem_for_gemm(self._plan.ctas)
        self._cta.p_pipeline(self._row.q_stage, part).producer_commit(self._number)
        if part + 1 < len(self._parts):
            self._acquire_p(part + 1)

    def _commit_if_whole(self, last_chunk: int) -> None:
        for part, chunks in enumerate(self._parts):
            if last_chunk == chunks[-1]:
                self._commit_p(part)

    def _correct_o(self, acc_scale: Float32, first: Boolean) -> None:
        """Has `acc_scale` applied to O as the previous step left it. At a work tile's first step there is no O yet."""
        place = self._cta, self._thread, self._row.q_stage
        correct = correction.send_scale if self._plan.has_correction else correction.rescale_o
        when(~first, lambda: correct(*place, self._number - 1, acc_scale))

    def _start_other_warpgroup(self) -> None:
        """Tells the second softmax warpgroup that the CTA's first step is under way."""
        if self._plan.staggered and self._first_key is not None:
            pipeline = self._cta.pipeline("stagger")
            when((self._number == 0) & (self._thread.warpgroup == 0), lambda: pipeline.producer_commit(Int32(0)))

    def _finish(self, groups: list[range], scores: list[Chunk]) -> None:
        """Writes P, given the scores of the first group of chunks."""
        exponentials = self._row.softmax.exponentials()
        for chunks in groups:
            if chunks is not groups[0]:
                scores = self._load(chunks)
            if chunks is groups[-1]:
                self._release_s()
            for chunk, values in zip(chunks, scores, strict=True):
                self._write_p(chunk, values, exponentials)
                self._commit_if_whole(chunk)
        self._row.softmax.add_to_row_sum(exponentials.total())

    def _finish_with_large_max(self) -> None:
        """Writes P in a short loop that loads S again, since ordinary inputs never come here."""
        parts = range(len(self._parts))
        for part in parts:
            self._acquire_p(part)
        for_each(0, len(self._chunks), lambda chunk: self._write_p_slowly(chunk, *self._load([chunk])))
        self._release_s()
        for part in parts:
            self._commit_p(part)

    def run(self, first: Boolean) -> None:
        """`first` says whether the step is the first of its work tile."""
        if self._plan.speculative:
            self._speculate(first)
        else:
            self._run_with_maximum(first)

    def _run_with_maximum(self, first: Boolean) -> None:
        """The maximum must come first, so the chunks that do not fit the registers are loaded twice."""
        plan, softmax = self._plan, self._row.softmax
        held = plan.held_columns // CHUNK
        groups = [self._chunks[start : start + held] for start in self._chunks[::held]]
        self._s_pipeline.consumer_wait(self._number)
        later_maxima = [maximum(self._load(chunks)) for chunks in groups[1:]]
        scores = self._load(groups[0])
        acc_scale = softmax.update_row_max(maximum(scores, *later_maxima))
        self._start_other_warpgroup()
        # A correction warpgroup gets the factor at once, and rescales O meanwhile. A softmax warp does that after P.
        if plan.has_correction:
            self._correct_o(acc_scale, first)
        either(softmax.has_large_max(), self._finish_with_large_max, lambda: self._finish(groups, scores))
        if not plan.has_correction:
            self._correct_o(acc_scale, first)

    def _speculate(self, first: Boolean) -> None:
        """A step without the search for a maximum, so the first exponentials start as soon as their scores arrive.

        Any `row_max` serves that keeps P in range. The one in hand is a score that the row has seen, so the row's sum
        cannot underflow. S is kept, and a warp whose P comes out too large takes the step again. That is decided
        before the first part of P is signalled, since the PV GEMM cannot be undone.
        """
        softmax, head = self._row.softmax, self._parts[0]
        self._s_pipeline.consumer_wait(self._number)
        scores = self._load(self._chunks)
        self._release_s()
        if self._first_key is not None:
            softmax.guess_row_max(scores[0])
        exponentials = softmax.exponentials()
        for chunk in head:
            self._write_p(chunk, scores[chunk], exponentials)
        self._start_other_warpgroup()

        def go_on() -> None:
            self._commit_p(0)
            for chunk in self._chunks[head.stop :]:
                self._write_p(chunk, scores[chunk], exponentials)
                self._commit_if_whole(chunk)
            softmax.add_to_row_sum(exponentials.total())

        def redo() -> None:
            if self._plan.p_in_tmem:
                row_copy.wait_for_tmem_stores()
            acc_scale = softmax.update_row_max(maximum(scores))
            place = self._cta, self._thread, self._row.q_stage
            when(~first, lambda: correction.rescale_o_before_p(*place, self._number, acc_scale))
            for chunk in self._chunks:
                self._write_p_slowly(chunk, scores[chunk])
                self._commit_if_whole(chunk)

        either(softmax.speculation_failed(exponentials.total(), scores[head.stop :]), redo, go_on)
