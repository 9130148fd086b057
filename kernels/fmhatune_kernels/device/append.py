"""The launch that writes a call's new keys and values into the cache, before attention. A CTA takes a token."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from fmhatune_kernels.device.branches import for_each, when
from fmhatune_kernels.device.cache import Cache, Slot, scales_of, select
from fmhatune_kernels.device.ptx import (
    LANES,
    address_of,
    ceil_div,
    divide,
    let_next_launch_start,
    load,
    load_if,
    ptx,
    store,
    unpack,
    wait_for_earlier_launches,
)
from fmhatune_kernels.device.vectors import VECTOR
from fmhatune_kernels.problem import Spec

_THREADS = 128
_TO_E4M3 = """{
.reg .b16 low, high;
cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
mov.b32 $0, {low, high};
}"""


@cute.jit
def _sequence_of_row(cache: Cache, row: Int32) -> Int32:
    """The last packed sequence that starts at or before the row. A warp searches, each lane trying one sequence."""
    low, width = Int32(0), select(cache.packed != 0, cache.sequences, 0)
    while width > 1:
        stride = ceil_div(width, LANES)
        ahead = cute.arch.lane_idx() * stride
        start = load_if(ahead < width, "global", address_of(cache.starts_q, low + ahead), row + 1)[0]
        lanes_begun = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(start <= row)))
        skipped = cutlass.max(lanes_begun - 1, 0) * stride
        low, width = low + skipped, cutlass.min(stride, width - skipped)
    return low


def _quantized(dtype: str, pairs: list[Int32], scale: Float32) -> list[Int32]:
    values = [value for pair in pairs for value in unpack(dtype, pair)]
    scaled = [ptx("div.rn.f32 $0, $1, $2;", [Float32], value, scale, pure=True)[0] for value in values]
    return [ptx(_TO_E4M3, [Int32], *scaled[first : first + 4], pure=True)[0] for first in (0, 4)]


def _copy_token(
    dtype: str, new: cute.Tensor, pool: cute.Tensor, scales: Any, token: tuple[Int32, Int32], slot: Slot
) -> None:
    """Copies all heads of one token's key or value, 16 bytes of it at a time for each thread."""
    per_head, thread = pool.shape[3] // VECTOR, cute.arch.thread_idx()[0]

    def copy(turn: Int32) -> None:
        vector = turn * _THREADS + thread
        kv_head = divide(vector, per_head)
        column = (vector - kv_head * per_head) * VECTOR
        words = load("global", address_of(new, *token, kv_head, column), Int32, 4)
        if scales is not None:
            words = _quantized(dtype, words, scales.of(kv_head))
        store("global", address_of(pool, *slot, kv_head, column), *words)

    for_each(0, (pool.shape[2] * per_head - thread + _THREADS - 1) // _THREADS, copy)


def _append_token(dtype: str, cache: Cache, new: tuple[cute.Tensor, ...], scales: tuple[Any, ...]) -> None:
    let_next_launch_start()
    wait_for_earlier_launches()
    token = cute.arch.block_idx()[0]
    batch = divide(token, cache.appended)
    row = token - batch * cache.appended
    sequence = cache.sequence(batch + _sequence_of_row(cache, row))
    key = sequence.cached + row - sequence.start
    slot = cache.slot(sequence, key, (key >= sequence.cached) & (key < sequence.keys))

    def copy() -> None:
        for rows, pool, pool_scales in zip(new, (cache.k, cache.v), scales, strict=True):
            _copy_token(dtype, rows, pool, pool_scales, (batch, row), slot)

    when(cache.has(slot), copy)


def launch_append(spec: Spec, cache: Cache, given: Any, stream: Any, pdl: bool = False) -> None:
    """Host code that launches the kernel if the call appends. With `pdl` it is a programmatic dependent launch."""

    @cute.kernel
    def append(cache: Cache, k_new: cute.Tensor, v_new: cute.Tensor, k_scale: Any, v_scale: Any) -> None:
        _append_token(spec.dtype, cache, (k_new, v_new), (k_scale, v_scale))

    def launch() -> None:
        append(cache, given.k_new, given.v_new, *scales_of(spec, given)).launch(
            grid=(given.k_new.shape[0] * cache.appended, 1, 1), block=(_THREADS, 1, 1), stream=stream, use_pdl=pdl
        )

    when(cache.appended > 0, launch)
