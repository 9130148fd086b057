"""Loads Q, K and V. A KV tile comes in the quickest of three ways that the launch's pages allow.

One TMA copy brings a tile that lies within one page, or in a tensor that has no pages. Smaller pages come in pieces
of `PIECE_ROWS` keys, each by TMA. Pages whose size is no multiple of that are gathered row by row. So is the last tile
of a sequence's V: P is 0 past its end, but 0 times a NaN in an unused slot would be NaN, and a gather puts zeros there.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import AddressSpace, Boolean, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from fmhatune_kernels.device.branches import either, for_each, when
from fmhatune_kernels.device.cache import Slot
from fmhatune_kernels.device.ptx import LANES, address_of, ptx
from fmhatune_kernels.device.sequences import Coord
from fmhatune_kernels.device.tma import TmaTensor, tma_view
from fmhatune_kernels.prefill.batch import PIECE_ROWS
from fmhatune_kernels.prefill.dealing import Dealing
from fmhatune_kernels.prefill.gather import Tile, block_columns, finish_gathers, start_gather, swizzled_layout
from fmhatune_kernels.prefill.outputs import place_in
from fmhatune_kernels.prefill.params import Params
from fmhatune_kernels.prefill.work import Work, WorkRing, for_each_item

# The next item is asked for this many keys before the last load, which covers finding it and loading its Q.
_NOTICE_KEYS = 256
_LINE_COLUMNS = 64  # in a line of the L2


def _tma_tensor(tensor: cute.Tensor, padded_hd: int, rows: int, columns: int) -> TmaTensor:
    layout = swizzled_layout(tensor.element_type, rows, columns)
    view = tma_view(tensor, padded_hd, clipped=False)
    return TmaTensor(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), view, layout, (rows, columns)))


class Source(NamedTuple):
    """K or V, with its tensor maps for a whole KV tile and, in a cache, for one swizzled block of a piece."""

    tensor: cute.Tensor
    whole: TmaTensor
    piece: Any


class KvSources(NamedTuple):
    k: Source
    v: Source
    in_one_page: Any  # whether each KV tile is. Both truth values are None with no cache.
    in_pieces: Any  # whether each piece lies in one page

    @classmethod
    def of(cls, dealing: Dealing, given: Any, padded_hds: tuple[int, int]) -> "KvSources":
        spec = dealing.spec

        def source(tensor: cute.Tensor, padded_hd: int) -> Source:
            piece = _tma_tensor(tensor, padded_hd, PIECE_ROWS, block_columns(padded_hd)) if spec.cache else None
            return Source(tensor, _tma_tensor(tensor, padded_hd, dealing.tile_n, padded_hd), piece)

        k, v = map(source, (given.k, given.v), padded_hds)
        if not spec.cache:
            return cls(k, v, None, None)
        page_size = given.k.shape[1]
        # Under a window, KV tiles start at any piece.
        in_one_page = given.paged == 0 if spec.window else (given.paged == 0) | (page_size % dealing.tile_n == 0)
        return cls(k, v, Int32(in_one_page), Int32(page_size % PIECE_ROWS == 0))

    def prefetch_descriptors(self) -> None:
        for tensor in (self.k.whole, self.v.whole, self.k.piece, self.v.piece):
            if tensor is not None:
                cpasync.prefetch_descriptor(tensor.atom)


def arrive(barrier: cute.Pointer) -> None:
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)


def start_q(params: Params, work: Work, first_row: Int32, tile: Tile) -> None:
    """Starts to gather a tile of Q from a work tile's `first_row` on. Rows past the sequence's end are zeros."""
    first = work.first_row + first_row

    def locate(row: Int32) -> tuple[Boolean, Int64]:
        at = place_in(params, work, first + row)
        return first + row < work.rows, address_of(params.q, at.batch, at.row, at.head)

    start_gather(tile, params.q.shape[3], locate)


def prefetch_q(params: Params, work: Work, tile_m: int) -> None:
    """Brings a work tile's Q into the L2. A lone buffer for Q is released too late to hide a trip to device memory."""

    def prefetch(block: Int32) -> None:
        row = cutlass.min(work.first_row + block * LANES + cute.arch.lane_idx(), work.rows - 1)
        at = place_in(params, work, row)
        for column in range(0, params.q.shape[3], _LINE_COLUMNS):
            ptx("prefetch.global.L2 [$0];", [], address_of(params.q, at.batch, at.row, at.head, column))

    for_each(0, tile_m // LANES, prefetch)


@dataclass(frozen=True)
class KvLoader:
    """Fills the pipeline of K or of V, whose first stage is the tile `first_stage`. A whole warp runs it."""

    dealing: Dealing
    params: Params
    sources: KvSources
    is_v: bool
    pipeline: Any  # of either architecture
    first_stage: Tile

    @property
    def _source(self) -> Source:
        return self.sources.v if self.is_v else self.sources.k

    @property
    def _bytes(self) -> int:
        return self.first_stage.rows * self.first_stage.columns * self._source.tensor.element_type.width // 8  # type: ignore[no-any-return]

    def _tile(self, step: Int32) -> Tile:
        return self.first_stage._replace(address=self.first_stage.address + self.pipeline.stage(step) * self._bytes)

    def _slot(self, work: Work, key: Int32) -> Slot:
        """The slot of a key that is counted from the work item's origin. Past the item's end there is none."""
        return self.params.batch.slot(work.sequence, work.origin + key, key < work.keys)  # type: ignore[no-any-return]

    def _expect_tma(self, step: Int32) -> None:
        self.pipeline.producer_acquire(step)
        self.pipeline.producer_expect_tx(step, self._bytes)

    def _copy(self, tensor: TmaTensor, at: Coord, column: int, box: Tile, step: Int32) -> None:
        """One TMA copy. A page that the pool does not have gives zeros."""
        element = self._source.tensor.element_type
        layout = swizzled_layout(element, box.rows, box.columns)
        start = cute.make_ptr(element, box.address, AddressSpace.smem, assumed_align=1024)
        target = cute.make_tensor(cute.recast_ptr(start, layout.inner, element), layout.outer)
        smem, gmem = tensor.partition(at, target, column)
        cute.copy(tensor.atom, gmem, smem, tma_bar_ptr=self.pipeline.full_barrier(step))

    def _load_whole(self, work: Work, key: Int32, step: Int32) -> None:
        slot = self._slot(work, key)
        self._expect_tma(step)
        self._copy(self._source.whole, Coord(slot.place, work.kv_head, slot.page), 0, self._tile(step), step)

    def _load_pieces(self, work: Work, key: Int32, step: Int32) -> None:
        """Each of the first lanes looks up one piece, before the wait for the stage."""
        tile, uniform = self._tile(step), cute.arch.make_warp_uniform
        pieces, width = tile.rows // PIECE_ROWS, block_columns(tile.columns)
        slots = self._slot(work, key + cutlass.min(cute.arch.lane_idx(), pieces - 1) * PIECE_ROWS)
        kv_head = uniform(work.kv_head)
        self._expect_tma(step)
        for piece in range(pieces):
            page, place = (cute.arch.shuffle_sync(value, piece) for value in slots)
            for column in range(0, tile.columns, width):
                box = Tile(tile.address_of(piece * PIECE_ROWS, column), PIECE_ROWS, width)
                self._copy(self._source.piece, Coord(place, kv_head, page), column, box, step)

    def _gather(self, work: Work, key: Int32, step: Int32) -> None:
        tensor = self._source.tensor

        def locate(row: Int32) -> tuple[Boolean, Int64]:
            slot = self._slot(work, key + row)
            return self.params.batch.has(slot), address_of(tensor, *slot, work.kv_head)

        self.pipeline.producer_acquire(step)
        start_gather(self._tile(step), tensor.shape[3], locate)
        finish_gathers()
        arrive(self.pipeline.full_barrier(step))

    def load(self, work: Work, kv_tile: Int32, step: Int32) -> None:
        spec, sources, key = self.dealing.spec, self.sources, kv_tile * self.dealing.tile_n
        whole, pieces, gather = (
            partial(way, work, key, step) for way in (self._load_whole, self._load_pieces, self._gather)
        )
        ragged = work.keys - key < self.dealing.tile_n if self.is_v else Boolean(False)
        if spec.cache:
            by_tma = (sources.in_one_page | sources.in_pieces) != 0
            either(by_tma & ~ragged, lambda: either(sources.in_one_page != 0, whole, pieces), gather)
        elif spec.varlen and self.is_v:
            either(ragged, gather, whole)
        else:
            whole()


def _load_item(ring: WorkRing, loaders: tuple[KvLoader, ...], index: Int32, kv_tiles: Int32, first_step: Int32) -> None:
    notice = cutlass.min(-(-_NOTICE_KEYS // ring.dealing.tile_n), kv_tiles - 1)

    def load(done: Int32) -> None:
        kv_tile = kv_tiles - 1 - done
        for loader in loaders:
            if not loader.is_v:
                when(kv_tile == notice, ring.request_next)
            loader.load(ring.read(index), kv_tile, first_step + done)

    for_each(0, kv_tiles, load)


def run_load_warp(ring: WorkRing, *loaders: KvLoader) -> Int32:
    """Loads each item's KV tiles, last to first, and returns the number of steps. K's warp asks for the next item."""
    return for_each_item(ring, partial(_load_item, ring, loaders))[1]
