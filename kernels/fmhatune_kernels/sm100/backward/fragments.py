"""Moves a warp's 32 rows of a matrix between its registers and tensor or shared memory.

A thread has four rows, 8 apart, and of each row two adjacent columns in every eight. Over keys a column is a query, so
this takes a quarter of the loads of LSE and delta that a whole row for each thread would.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.ptx import pack, ptx
from fmhatune_kernels.sm100.backward.plan import PANEL
from fmhatune_kernels.sm100.plan import ELEMENT_BYTES, ROWS, WARP

THREAD_ROWS = 4
GROUP = 8  # columns, of which a thread has a pair
HALF = 16  # the rows that one instruction moves
_ROW_BYTES = PANEL * ELEMENT_BYTES

Pair = tuple[Float32, Float32]
Group = list[Pair]  # a thread's pair of each of its rows
Rounded = list[Int32]  # a `Group` in 16 bits


def first_row() -> Int32:
    """The first of this thread's rows, among its warp's."""
    return cute.arch.lane_idx() >> 2


def first_column() -> Int32:
    """The first column of this thread's pair, within a group."""
    return (cute.arch.lane_idx() & 3) * 2


def lanes_of(warp: Any) -> Int32:
    """What an address in tensor memory needs added to name the rows of a warp of a warpgroup."""
    return warp * WARP << 16


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def load_and_wait(shape: str, addresses: Sequence[Int32], count: int, suffix: str = "") -> list[list[Float32]]:
    """Loads `count` registers from each address of tensor memory."""
    total = len(addresses) * count
    loads = [
        f"tcgen05.ld.sync.aligned.{shape}.b32 {_registers(index * count, count)}, [${total + index}]{suffix};"
        for index in range(len(addresses))
    ]
    values = ptx("\n".join([*loads, "tcgen05.wait::ld.sync.aligned;"]), [Float32] * total, *addresses)
    return [values[start : start + count] for start in range(0, total, count)]


def load_tmem(address: Int32, columns: int) -> list[Group]:
    """Loads the groups of so many columns, and waits for them."""
    count = columns // GROUP
    at_once = min(count & -count, 8)  # An instruction repeats its shape a power of two times.
    starts = [address + (half << 16) + first * GROUP for first in range(0, count, at_once) for half in (0, HALF)]
    loaded = load_and_wait(f"16x256b.x{at_once}", starts, 4 * at_once)
    return [
        [(half[at], half[at + 1]) for half in halves for at in (4 * group, 4 * group + 2)]
        for halves in zip(loaded[::2], loaded[1::2], strict=True)
        for group in range(at_once)
    ]


def rounded(dtype: str, group: Group) -> Rounded:
    return [pack(dtype, *pair) for pair in group]


def _words_of_half(groups: Sequence[Rounded], half: int) -> list[Int32]:
    return [word for group in groups for word in group[2 * half : 2 * half + 2]]


def store_tmem(address: Int32, groups: Sequence[Rounded]) -> None:
    """Starts to store a power of two of groups. A pair takes one column."""
    for half in range(2):
        words = _words_of_half(groups, half)
        text = f"tcgen05.st.sync.aligned.16x128b.x{len(groups)}.b32 [$0], {_registers(1, len(words))};"
        ptx(text, [], address + (half * HALF << 16), *words)


def smem_offset(warp: Int32, column: Int32) -> Int32:
    """This lane's part in the `store_smem` of a warp's 16 columns from `column`, in bytes from the start of a tile."""
    lane = cute.arch.lane_idx()
    row, group = warp * WARP + (lane & (HALF - 1)), (column >> 3) + (lane >> 4)
    panel, swizzled = group >> 3, (group ^ row) & 7
    return (panel * ROWS + row) * _ROW_BYTES + swizzled * (GROUP * ELEMENT_BYTES)


def store_smem(address: Int32, groups: Sequence[Rounded]) -> None:
    """Stores two groups to a swizzled tile."""
    for half in range(2):
        text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {_registers(1, 4)};"
        ptx(text, [], address + half * HALF * _ROW_BYTES, *_words_of_half(groups, half))
