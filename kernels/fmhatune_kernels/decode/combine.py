"""The end of a split: its rows go to O if it is a whole work tile, and else to the workspace, to be combined."""

from cutlass import Float32, Int32, Int64, cute

from fmhatune_kernels.decode.cta import Cta
from fmhatune_kernels.decode.partials import (
    Partial,
    Piece,
    load_partial,
    merged,
    of_cta,
    store_output,
    store_partial,
    workspace_row,
)
from fmhatune_kernels.decode.work import Split, Work
from fmhatune_kernels.device.branches import either, for_each, when
from fmhatune_kernels.device.ptx import LANES, address_of, divide, load, ptx, store, wait_for_earlier_launches

_AT_ONCE = 4  # splits whose partial results a lane has in flight
_LANE_BITS = 5


def _rounds(count: Int32, first: Int32, stride: Int32) -> Int32:
    """How many of `first`, `first + stride` and so on are under `count`. `first` is under `stride`."""
    return divide(count - first + stride - 1, stride)


def _combine(work: Work, split: Split, warp: Int32, warps: Int32) -> None:
    """Does one of so many warps' part in combining the splits of a work tile, which are all in the workspace.

    The more splits there are, the more lanes share a piece, so that each has all its loads in flight at once.
    """
    plan, lane = work.plan, cute.arch.lane_idx()
    pieces, nothing = split.rows * plan.row_pieces, Partial.of_no_keys(plan)
    sharing_bits = sum(Int32(split.count > _AT_ONCE << bits) for bits in range(_LANE_BITS))
    sharing, warp_pieces = Int32(1) << sharing_bits, Int32(LANES) >> sharing_bits
    first_index = lane & (sharing - 1)
    total = cute.make_rmem_tensor(len(nothing.words), Float32)

    def keep(partial: Partial) -> None:
        for place, word in enumerate(partial.words):
            total[place] = word

    def kept() -> Partial:
        return Partial.of([total[place] for place in range(cute.size(total))])

    def add_neighbour(bit: Int32) -> None:
        neighbour = Partial.of([cute.arch.shuffle_sync_bfly(word, Int32(1) << bit) for word in kept().words])
        keep(merged([kept(), neighbour]))

    def combine_pieces(turn: Int32) -> None:
        number = (turn * warps + warp) * warp_pieces + (lane >> sharing_bits)
        exists, piece = number < pieces, Piece.numbered(plan, number)

        def add_splits(batch: Int32) -> None:
            indices = [(batch * _AT_ONCE + ahead) * sharing + first_index for ahead in range(_AT_ONCE)]
            rows = [(exists & (each < split.count), workspace_row(work, split, each, piece.row)) for each in indices]
            wait_for_earlier_launches()  # As late as can be, so that all the above overlaps the first launch.
            keep(merged([kept(), *(load_partial(plan, wanted, row, piece) for wanted, row in rows)]))

        keep(nothing)
        for_each(0, divide(split.count + _AT_ONCE * sharing - 1, _AT_ONCE) >> sharing_bits, add_splits)
        for_each(0, sharing_bits, add_neighbour)
        when(exists & (first_index == 0), lambda: store_output(work, split, piece, kept()))

    for_each(0, _rounds(pieces, warp * warp_pieces, warps * warp_pieces), combine_pieces)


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

    def finish_piece(turn: Int32) -> None:
        piece = Piece.numbered(cta.plan, turn * threads + thread)
        partial = of_cta(cta, piece)
        either(
            split.count == 1,
            lambda: store_output(work, split, piece, partial),
            lambda: store_partial(work, split, piece, partial),
        )

    for_each(0, _rounds(split.rows * cta.plan.row_pieces, thread, Int32(threads)), finish_piece)
    if cta.plan.config.combine == "last":
        when(split.count > 1, lambda: _combine_if_last(cta, split))


def run_combine(work: Work) -> None:
    """The second launch, with the first one's grid. The CTAs whose shares begin inside a work tile combine it together.

    They need only the lengths to find it, so they do that before they wait for the first launch.
    """
    warp, warps = cute.arch.thread_idx()[0] >> _LANE_BITS, work.plan.combine_warps

    def combine(split: Split) -> None:
        when(
            split.index > 0, lambda: _combine(work, split, (split.index - 1) * warps + warp, (split.count - 1) * warps)
        )

    work.with_first_split(combine)
    wait_for_earlier_launches()  # Whatever follows this launch must follow the first one too.
