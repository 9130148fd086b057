"""The end of a split: its rows go to O if it is a whole work tile, and else to the workspace, to be combined."""

from cutlass import Float32, Int32, Int64, Uint32, cute

from fmhatune_kernels.decode.cta import Cta
from fmhatune_kernels.decode.partials import (
    COLUMNS,
    Partial,
    merged,
    of_cta,
    store_output,
    store_partial,
    workspace_row,
)
from fmhatune_kernels.decode.work import Split, Work
from fmhatune_kernels.device.branches import either, for_each, when
from fmhatune_kernels.device.ptx import LANES, address_of, load, load_if, ptx, store, wait_for_earlier_launches

COMBINE_WARPS = 4
_AT_ONCE = 4  # splits whose partial results a lane has in flight
_LANE_BITS = 5


def _row_and_column(work: Work, piece: Int32) -> tuple[Int32, Int32]:
    """A piece is `COLUMNS` columns of one row. A work tile's pieces are numbered row by row."""
    per_row = work.plan.spec.head_size_v // COLUMNS
    return Int32(Uint32(piece) // per_row), Int32(Uint32(piece) % per_row) * COLUMNS


def _pieces(work: Work, split: Split) -> Int32:
    return split.rows * (work.plan.spec.head_size_v // COLUMNS)


def _rounds(count: Int32, first: Int32, stride: Int32) -> Int32:
    """How many of `first`, `first + stride` and so on are under `count`. `first` is under `stride`."""
    return Int32(Uint32(count - first + stride - 1) // Uint32(stride))


def _combine(work: Work, split: Split, warp: Int32, warps: Int32) -> None:
    """Does one of so many warps' part in combining the splits of a work tile, which are all in the workspace.

    The more splits there are, the more lanes share a piece, so that each has all its loads in flight at once.
    """
    lane, statistics = cute.arch.lane_idx(), 4 * work.plan.spec.head_size_v
    sharing_bits = sum(Int32(split.count > _AT_ONCE << bits) for bits in range(_LANE_BITS))
    sharing, warp_pieces = Int32(1) << sharing_bits, Int32(LANES) >> sharing_bits
    first_index = lane & (sharing - 1)
    total = cute.make_rmem_tensor(2 + COLUMNS, Float32)

    def keep(partial: Partial) -> None:
        for place, word in enumerate(partial.words):
            total[place] = word

    def kept() -> Partial:
        return Partial.of([total[place] for place in range(cute.size(total))])

    def combine_pieces(number: Int32) -> None:
        piece = (number * warps + warp) * warp_pieces + (lane >> sharing_bits)
        exists, (row, column) = piece < _pieces(work, split), _row_and_column(work, piece)

        def partial_of(index: Int32) -> Partial:
            address, wanted, nothing = (
                workspace_row(work, split, index, row),
                exists & (index < split.count),
                Partial.of_no_keys(),
            )
            row_max, row_sum = load_if(wanted, "global.cg", address + statistics, *nothing.words[:2])
            return Partial(
                row_max, row_sum, tuple(load_if(wanted, "global.cg", address + Int64(4 * column), *nothing.o))
            )

        def add_splits(batch: Int32) -> None:
            indices = [(batch * _AT_ONCE + ahead) * sharing + first_index for ahead in range(_AT_ONCE)]
            keep(merged([kept(), *map(partial_of, indices)]))

        def add_neighbour(bit: Int32) -> None:
            keep(
                merged(
                    [kept(), Partial.of([cute.arch.shuffle_sync_bfly(word, Int32(1) << bit) for word in kept().words])]
                )
            )

        keep(Partial.of_no_keys())
        for_each(0, _rounds(split.count, Int32(0), _AT_ONCE * sharing), add_splits)
        for_each(0, sharing_bits, add_neighbour)
        when(exists & (first_index == 0), lambda: store_output(work, split, row, column, kept()))

    for_each(0, _rounds(_pieces(work, split), warp * warp_pieces, warps * warp_pieces), combine_pieces)


def _combine_if_last(cta: Cta, split: Split) -> None:
    """Counts this split as ended. The CTA that ends a work tile's last split combines them all."""
    work, ticket = cta.work, cta.smem + cta.plan.ticket_offset
    thread = cute.arch.thread_idx()[0]
    counter = address_of(cta.params.counters) + Int64(4 * ((work.share - split.index) * work.kv_heads + work.kv_head))

    def take_ticket() -> None:
        # The barriers extend this thread's release and acquire to the other consumers.
        store("shared", ticket, ptx("atom.acq_rel.gpu.global.add.s32 $0, [$1], 1;", [Int32], counter)[0])

    cta.sync_consumers()
    when(thread == 0, take_ticket)
    cta.sync_consumers()
    is_last = load("shared", ticket, Int32)[0] == split.count - 1
    when(is_last, lambda: _combine(work, split, thread >> _LANE_BITS, Int32(cta.plan.config.warps)))


def finish_split(cta: Cta, split: Split) -> None:
    """All consumers call it, once their partial results are in shared memory."""
    work, threads, thread = cta.work, LANES * cta.plan.config.warps, cute.arch.thread_idx()[0]

    def finish_piece(number: Int32) -> None:
        row, column = _row_and_column(work, number * threads + thread)
        partial = of_cta(cta, row, column)
        either(
            split.count == 1,
            lambda: store_output(work, split, row, column, partial),
            lambda: store_partial(work, split, row, column, partial),
        )

    for_each(0, _rounds(_pieces(work, split), thread, Int32(threads)), finish_piece)
    if cta.plan.config.combine == "last":
        when(split.count > 1, lambda: _combine_if_last(cta, split))


def run_combine(work: Work) -> None:
    """The second launch. It has the first one's grid, and each CTA helps with the work tiles that its twin split.

    It needs only the lengths to find those, so it does that before it waits for the first launch.
    """
    warp = cute.arch.thread_idx()[0] >> _LANE_BITS

    def combine(split: Split) -> None:
        wait_for_earlier_launches()
        _combine(work, split, split.index * COMBINE_WARPS + warp, split.count * COMBINE_WARPS)

    work.for_each_split(lambda split: when(split.count > 1, lambda: combine(split)))
    wait_for_earlier_launches()  # Whatever follows this launch must follow the first one too.
