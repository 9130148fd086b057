"""The computing warps. Each runs an online softmax of its own over its rows and its share of every KV tile's keys."""

import functools
import math
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.decode.combine import finish_split
from fmhatune_kernels.decode.cta import Cta, counter
from fmhatune_kernels.decode.fragments import BLOCK, Fragments, elements, load_k, load_v
from fmhatune_kernels.decode.partials import shared_row
from fmhatune_kernels.decode.plan import STATISTICS
from fmhatune_kernels.decode.queries import Queries, load_queries
from fmhatune_kernels.decode.work import Split
from fmhatune_kernels.device.branches import for_each, when
from fmhatune_kernels.device.cache import is_index
from fmhatune_kernels.device.ptx import divide, store
from fmhatune_kernels.device.scaling import tanh
from fmhatune_kernels.device.softmax import INITIAL_ROW_MAX, exp2, rounded_product


@dataclass(frozen=True)
class _Warp:
    """One warp's state during a split. `visible` has, for each own row, its first key and how many it sees."""

    cta: Cta
    fragments: Fragments
    first_key: Int32  # of its keys in a KV tile
    queries: Queries
    visible: list[tuple[Int32, Int32]]
    o: cute.Tensor
    row_max: cute.Tensor
    row_sum: cute.Tensor  # of this lane's columns

    def scores(self, item: Int32) -> cute.Tensor:
        plan = self.cta.plan
        scores = self.fragments.accumulator(plan.warp_keys)
        for chunk in range(0, plan.k_chunks, 2):
            for key_block in range(0, plan.warp_keys // BLOCK, 2):
                self.fragments.gemm(
                    scores, self.queries.blocks, load_k(self.cta, item, self.first_key, key_block, chunk)
                )
        return scores

    def scale_and_mask(self, scores: cute.Tensor, tile_key: Int32) -> None:
        """Turns the scores of the KV tile that starts at `tile_key` into exponents of 2."""
        for row_block, key_block, neighbour in elements(scores):
            row = self.fragments.own_row(row_block, neighbour)
            exponent = rounded_product(scores[row_block, key_block, neighbour], self.queries.factors[row])
            if self.cta.plan.spec.softcap:
                exponent = rounded_product(tanh(exponent), self.cta.params.scaling.scale_log2)
            key = tile_key + self.first_key + key_block * BLOCK + self.fragments.column_in_block(neighbour)
            first, count = self.visible[row]
            seen = is_index(key - first, count)
            scores[row_block, key_block, neighbour] = Float32(cutlass.select_(seen, exponent, Float32(-math.inf)))

    def _of_row(self, accumulator: cute.Tensor, row: int) -> list[tuple[int, ...]]:
        return [at for at in elements(accumulator) if self.fragments.own_row(at[0], at[2]) == row]

    def exponentiate(self, exponents: cute.Tensor) -> None:
        """Turns the exponents into P, and brings each row's maximum, sum and O up to date."""
        for row in range(self.fragments.own_rows):
            own = self._of_row(exponents, row)
            row_max = functools.reduce(cute.arch.fmax, (exponents[at] for at in own), self.row_max[row])
            for lane_bit in self.fragments.row_lane_bits:
                row_max = cute.arch.fmax(row_max, cute.arch.shuffle_sync_bfly(row_max, lane_bit))
            correction = exp2(self.row_max[row] - row_max)
            for at in own:
                exponents[at] = exp2(exponents[at] - row_max)
            self.row_max[row] = row_max
            self.row_sum[row] = sum((exponents[at] for at in own), self.row_sum[row] * correction)
            for at in self._of_row(self.o, row):
                self.o[at] *= correction

    def accumulate(self, item: Int32, p: cute.Tensor) -> None:
        plan, operand = self.cta.plan, self.fragments.as_operand(p)
        for key_block in range(0, plan.warp_keys // BLOCK, 2):
            for chunk in range(0, plan.v_chunks, 2):
                self.fragments.gemm(self.o, operand, load_v(self.cta, item, self.first_key, key_block, chunk))

    def publish(self, key_warp: Int32, first_row: Int32) -> None:
        """Writes the warp's partial result to shared memory."""
        fragments = self.fragments
        for row in range(fragments.own_rows):
            address = shared_row(self.cta, key_warp, first_row + fragments.row(row))
            for at in self._of_row(self.o, row):
                store("shared", address + 4 * fragments.o_column(*at[1:]), self.o[at])
            row_sum = self.row_sum[row]
            for lane_bit in fragments.row_lane_bits:
                row_sum += cute.arch.shuffle_sync_bfly(row_sum, lane_bit)
            statistics = address + 4 * (self.cta.plan.partial_floats - STATISTICS)
            is_first = (fragments.lane & sum(fragments.row_lane_bits)) == 0
            when(is_first, functools.partial(store, "shared", statistics, self.row_max[row], row_sum))


def _begin(cta: Cta, split: Split, key_warp: Int32, first_row: Int32) -> _Warp:
    plan, fragments = cta.plan, Fragments(cta.plan, cute.arch.lane_idx())
    visible = []
    for row in range(fragments.own_rows):
        first, end = cta.work.visible_keys(split.sequence, split.first_row + first_row + fragments.row(row))
        visible.append((first, end - first))
    row_max, row_sum = (cute.make_rmem_tensor(fragments.own_rows, Float32) for _ in range(2))
    row_max.fill(INITIAL_ROW_MAX)
    row_sum.fill(0.0)
    queries = load_queries(cta, fragments, split, first_row)
    o = fragments.accumulator(plan.v_chunks * plan.chunk_elements)
    return _Warp(cta, fragments, key_warp * plan.warp_keys, queries, visible, o, row_max, row_sum)


def run_consumer(cta: Cta, warp_index: Int32) -> None:
    plan, items = cta.plan, counter()
    key_warp, first_row = warp_index & (plan.key_warps - 1), divide(warp_index, plan.key_warps) * plan.warp_rows

    def run_split(split: Split) -> None:
        warp = _begin(cta, split, key_warp, first_row)

        def compute(step: Int32) -> None:
            scores = warp.scores(items[0])
            warp.scale_and_mask(scores, split.first_key + step * plan.config.tile_n)
            warp.exponentiate(scores)
            warp.accumulate(items[0], scores)

        def run_step(step: Int32) -> None:
            cta.pipeline.consumer_wait(items[0])
            when(first_row < split.rows, lambda: compute(step))
            cta.pipeline.consumer_release(items[0])
            items[0] += 1

        for_each(0, cta.work.steps(split), run_step)
        cta.sync_consumers()  # The last split's partial results have been read.
        warp.publish(key_warp, first_row)
        cta.sync_consumers()
        finish_split(cta, split)

    cta.work.for_each_split(run_split)
