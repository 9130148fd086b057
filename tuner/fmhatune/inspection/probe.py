"""A kernel of one product, C = A B', that also copies out A's and C's memory as it is. This runs in a worker.

A is written by coordinate with the softmax's own stores, and the tensor cores read it by descriptor or address.
The copies use bare offsets and no layout of the DSL's.
"""

import os
from pathlib import Path
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, const_expr, cute
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream

from fmhatune.build.link import link
from fmhatune.inspection.layouts import ROWS, Tile
from fmhatune.inspection.trace import dtype_of
from fmhatune_kernels.sm100 import rows
from fmhatune_kernels.sm100.channel import Channel, fence_after_sync, fence_before_sync, fence_shared_for_products
from fmhatune_kernels.sm100.layouts import Product, as_matrix, in_smem, in_tmem

_STEP = 16  # elements of A at a time
_WORDS = 8  # of a copy, at a time
# Room for the largest operands: bytes of shared memory, and columns of tensor memory.
_B_AT, _BARRIERS_AT, _ADDRESS_AT, _SMEM_BYTES = 65_536, 196_608, 196_624, 196_640
_A_COLUMN, _COLUMNS = 256, 512


def _meet() -> None:
    fence_before_sync()
    cute.arch.sync_threads()
    fence_after_sync()


def _write_a(product: Product, target: cute.Tensor, a: cute.Tensor, warp: Int32, row: Int32) -> None:
    for chunk in range(product.k // _STEP):
        values = cute.make_rmem_tensor(_STEP, product.dtype)
        cute.autovec_copy(cute.local_tile(a[row, None], (_STEP,), (chunk,)), values)
        if product.a_in_tmem:
            rows.store(target, warp, chunk, values)
        else:
            rows.store_shared(target, row, chunk, values)
    rows.await_stores()


@cute.jit
def _write_b(target: cute.Tensor, b: cute.Tensor, thread: Int32) -> None:
    for index in cutlass.range(thread, cute.size(b), ROWS):
        target[index] = b[index]


def _copy_tmem(start: cute.Pointer, words: cute.Tensor, warp: Int32, lane: Int32) -> None:
    bare = cute.make_tensor(start, cute.make_layout(words.shape, stride=(1 << 16, 1)))
    for chunk in range(words.shape[1] // _WORDS):
        values = rows.load(bare, warp, chunk, _WORDS)
        rows.await_loads()
        cute.autovec_copy(values, cute.local_tile(words[lane, None], (_WORDS,), (chunk,)))


def _copy_smem(start: cute.Pointer, words: cute.Tensor, thread: Int32) -> None:
    bare = cute.make_tensor(cute.recast_ptr(start, dtype=Float32), words.layout)
    cute.autovec_copy(bare[thread, None], words[thread, None])


def _channel(smem: cute.Pointer) -> Channel:
    return Channel(cute.recast_ptr(smem + _BARRIERS_AT, dtype=Int64), 1)


@cute.jit
def _run(product: cutlass.Constexpr, a: cute.Tensor, b: cute.Tensor, a_words: cute.Tensor, c: cute.Tensor) -> None:
    smem = cute.arch.get_dyn_smem(Uint8, alignment=1024)
    thread, warp = cute.arch.thread_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
    holder = cute.recast_ptr(smem + _ADDRESS_AT, dtype=Int32)
    if warp == 0:
        with cute.arch.elect_one():
            _channel(smem).initialize(1, 1)
        cute.arch.mbarrier_init_fence()
        cute.arch.alloc_tmem(_COLUMNS, holder)
        cute.arch.relinquish_tmem_alloc_permit()
    _meet()
    tmem = cute.arch.retrieve_tmem_ptr(Float32, 16, holder)
    if const_expr(product.a_in_tmem):
        left = in_tmem(tmem + _A_COLUMN, product.a_tmem_layout(), product.dtype)
    else:
        left = in_smem(smem, product.a_layout(), product.dtype)
    right = in_smem(smem + _B_AT, product.b_layout(), product.dtype)
    _write_a(product, as_matrix(left), a, warp, thread)
    _write_b(as_matrix(right), b, thread)
    fence_shared_for_products(1)
    _meet()
    if warp == 0:
        product.issue(in_tmem(tmem, product.c_layout(), Float32), left, right, False)
        _channel(smem).publish_when_done(Int32(0))
    _channel(smem).wait(Int32(0))
    _copy_tmem(tmem, c, warp, thread)
    if const_expr(product.a_in_tmem):
        _copy_tmem(tmem + _A_COLUMN, a_words, warp, thread)
    else:
        _copy_smem(smem, a_words, thread)
    _meet()
    if warp == 0:
        cute.arch.dealloc_tmem(tmem, _COLUMNS)


def compile_into(folder: Path, tile: Tile, route: str) -> None:
    """`route` is "smem" or "tmem" for the second product with P there, or "scores" for the first product."""
    sizes = dtype_of(tile), tile.width, tile.tile_n, 1
    product = Product.of_scores(*sizes) if route == "scores" else Product.of_output(*sizes, route == "tmem")

    @cute.kernel
    def probe(a: cute.Tensor, b: cute.Tensor, a_words: cute.Tensor, c: cute.Tensor) -> None:
        _run(product, a, b, a_words, c)

    @cute.jit
    def fwd(a: cute.Tensor, b: cute.Tensor, a_words: cute.Tensor, c: cute.Tensor, stream: Any) -> None:
        probe(a, b, a_words, c).launch(grid=(1, 1, 1), block=(ROWS, 1, 1), smem=_SMEM_BYTES, stream=stream)

    shapes = [(ROWS, product.k), (product.n, product.k), (ROWS, product.k // 2), (ROWS, product.n)]
    tensors = [
        make_fake_compact_tensor(dtype, shape, stride_order=(1, 0), assumed_align=16)
        for dtype, shape in zip((product.dtype, product.dtype, Float32, Float32), shapes, strict=True)
    ]
    os.chdir(folder)
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    compiled = cute.compile(fwd, *tensors, stream, options="--enable-tvm-ffi --dump-dir .")
    (folder / "kernel.ptx").write_text(compiled.__ptx__)
    compiled.export_to_c(str(folder / "kernel.o"), function_name="fwd")
    link(folder / "kernel.o", folder / "kernel.so")
