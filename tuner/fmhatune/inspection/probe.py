"""A kernel of one GEMM, C = A B', that also copies out A's and C's memory as it is. This runs in a worker.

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
from fmhatune_kernels.sm100 import row_copy
from fmhatune_kernels.sm100.gemm import Gemm, as_matrix, in_smem, in_tmem
from fmhatune_kernels.sm100.pipeline import Pipeline, fence_after_sync, fence_before_sync, fence_smem_for_gemm

_STEP = 16  # elements of A at a time
_WORDS = 8  # of a copy, at a time
# Room for the largest operands: bytes of shared memory, and columns of tensor memory.
_B_AT, _BARRIERS_AT, _ADDRESS_AT, _SMEM_BYTES = 65_536, 196_608, 196_624, 196_640
_A_COLUMN, _COLUMNS = 256, 512


def _sync_cta() -> None:
    fence_before_sync()
    cute.arch.sync_threads()
    fence_after_sync()


def _write_a(gemm: Gemm, target: cute.Tensor, a: cute.Tensor, warp: Int32, row: Int32) -> None:
    for chunk in range(gemm.k // _STEP):
        values = cute.make_rmem_tensor(_STEP, gemm.dtype)
        cute.autovec_copy(cute.local_tile(a[row, None], (_STEP,), (chunk,)), values)
        if gemm.a_in_tmem:
            row_copy.store_tmem(target, warp, chunk, values)
        else:
            row_copy.store_smem(target, row, chunk, values)
    row_copy.wait_for_tmem_stores()


@cute.jit
def _write_b(target: cute.Tensor, b: cute.Tensor, thread: Int32) -> None:
    for index in cutlass.range(thread, cute.size(b), ROWS):
        target[index] = b[index]


def _copy_tmem(start: cute.Pointer, words: cute.Tensor, warp: Int32, lane: Int32) -> None:
    bare = cute.make_tensor(start, cute.make_layout(words.shape, stride=(1 << 16, 1)))
    for chunk in range(words.shape[1] // _WORDS):
        values = row_copy.load_tmem(bare, warp, chunk, _WORDS)
        row_copy.wait_for_tmem_loads()
        cute.autovec_copy(values, cute.local_tile(words[lane, None], (_WORDS,), (chunk,)))


def _copy_smem(start: cute.Pointer, words: cute.Tensor, thread: Int32) -> None:
    bare = cute.make_tensor(cute.recast_ptr(start, dtype=Float32), words.layout)
    cute.autovec_copy(bare[thread, None], words[thread, None])


def _pipeline(smem: cute.Pointer) -> Pipeline:
    return Pipeline(cute.recast_ptr(smem + _BARRIERS_AT, dtype=Int64), 1)


@cute.jit
def _run(gemm: cutlass.Constexpr, a: cute.Tensor, b: cute.Tensor, a_words: cute.Tensor, c: cute.Tensor) -> None:
    smem = cute.arch.get_dyn_smem(Uint8, alignment=1024)
    thread, warp = cute.arch.thread_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
    tmem_address = cute.recast_ptr(smem + _ADDRESS_AT, dtype=Int32)
    if warp == 0:
        with cute.arch.elect_one():
            _pipeline(smem).initialize(1, 1)
        cute.arch.mbarrier_init_fence()
        cute.arch.alloc_tmem(_COLUMNS, tmem_address)
        cute.arch.relinquish_tmem_alloc_permit()
    _sync_cta()
    tmem = cute.arch.retrieve_tmem_ptr(Float32, 16, tmem_address)
    if const_expr(gemm.a_in_tmem):
        left = in_tmem(tmem + _A_COLUMN, gemm.a_tmem_layout(), gemm.dtype)
    else:
        left = in_smem(smem, gemm.a_layout(), gemm.dtype)
    right = in_smem(smem + _B_AT, gemm.b_layout(), gemm.dtype)
    _write_a(gemm, as_matrix(left), a, warp, thread)
    _write_b(as_matrix(right), b, thread)
    fence_smem_for_gemm(1)
    _sync_cta()
    if warp == 0:
        gemm.issue(in_tmem(tmem, gemm.c_layout(), Float32), left, right, False)
        _pipeline(smem).producer_commit_after_gemms(Int32(0))
    _pipeline(smem).consumer_wait(Int32(0))
    _copy_tmem(tmem, c, warp, thread)
    if const_expr(gemm.a_in_tmem):
        _copy_tmem(tmem + _A_COLUMN, a_words, warp, thread)
    else:
        _copy_smem(smem, a_words, thread)
    _sync_cta()
    if warp == 0:
        cute.arch.dealloc_tmem(tmem, _COLUMNS)


def compile_into(folder: Path, tile: Tile, route: str) -> None:
    """Compiles the probe. `route` is "smem" or "tmem" for the PV GEMM with P there, or "scores" for the QK GEMM."""
    sizes = dtype_of(tile), tile.width, tile.tile_n, 1
    gemm = Gemm.qk(*sizes) if route == "scores" else Gemm.pv(*sizes, route == "tmem")

    @cute.kernel
    def probe(a: cute.Tensor, b: cute.Tensor, a_words: cute.Tensor, c: cute.Tensor) -> None:
        _run(gemm, a, b, a_words, c)

    @cute.jit
    def fwd(a: cute.Tensor, b: cute.Tensor, a_words: cute.Tensor, c: cute.Tensor, stream: Any) -> None:
        probe(a, b, a_words, c).launch(grid=(1, 1, 1), block=(ROWS, 1, 1), smem=_SMEM_BYTES, stream=stream)

    shapes = [(ROWS, gemm.k), (gemm.n, gemm.k), (ROWS, gemm.k // 2), (ROWS, gemm.n)]
    tensors = [
        make_fake_compact_tensor(dtype, shape, stride_order=(1, 0), assumed_align=16)
        for dtype, shape in zip((gemm.dtype, gemm.dtype, Float32, Float32), shapes, strict=True)
    ]
    os.chdir(folder)
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    compiled = cute.compile(fwd, *tensors, stream, options="--enable-tvm-ffi --dump-dir .")
    (folder / "kernel.ptx").write_text(compiled.__ptx__)
    compiled.export_to_c(str(folder / "kernel.o"), function_name="fwd")
    link(folder / "kernel.o", folder / "kernel.so")
