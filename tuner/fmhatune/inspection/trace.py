"""Asks the DSL for the layouts that the generator uses. This runs in a worker."""

from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import tcgen05

from fmhatune.inspection.layouts import ROWS, InSmem, InTmem, Layouts, Matrix, Mode, ThreadPart, Tile
from fmhatune_kernels.device.signature import element_type
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100 import row_copy
from fmhatune_kernels.sm100.gemm import Gemm, as_matrix, in_tmem

_THREADS = (0, 1, 31, 32, 127)


def dtype_of(tile: Tile) -> Any:
    return element_type(Spec(tile.width, tile.dtype, False))


def _mode(layout: cute.Layout, index: int) -> Mode:
    sizes, strides = (cute.flatten_to_tuple(part[index]) for part in (layout.shape, layout.stride))
    return tuple(zip(sizes, strides, strict=True))


def _matrix(layout: cute.Layout, text: object) -> Matrix:
    plain = as_matrix(layout)
    return Matrix(str(text), _mode(plain, 0), _mode(plain, 1))


def _thread_parts(op: Any, layout: cute.Layout, dtype: Any) -> tuple[ThreadPart, ...]:
    start = cute.make_ptr(Float32, 0, cute.AddressSpace.tmem, assumed_align=16)
    words = cute.recast_tensor(as_matrix(in_tmem(start, layout, dtype)), Float32)
    width = cute.size(words, mode=[1])
    copy = row_copy.tmem_copy(op, words, min(width & -width, 32))
    parts = []
    for thread in _THREADS:
        part, cells = copy.get_slice(thread), cute.make_identity_tensor((ROWS, width))
        own = part.partition_D(cells) if op is tcgen05.Ld32x32bOp else part.partition_S(cells)
        parts.append(ThreadPart(thread, cute.size(own), own[0], own[cute.size(own) - 1]))
    return tuple(parts)


def _describe(tile: Tile) -> Layouts:
    sizes = dtype_of(tile), tile.width, tile.tile_n, tile.ctas
    from_tmem, from_smem = (Gemm.pv(*sizes, p_in_tmem) for p_in_tmem in (True, False))
    s, o, p = Gemm.qk(*sizes).c_layout(), from_tmem.c_layout(), from_tmem.a_tmem_layout()
    shared = from_smem.a_layout()
    swizzle = shared.inner
    return Layouts(
        tile,
        s=InTmem(_matrix(s, s), 1),
        o=InTmem(_matrix(o, o), 1),
        p_tmem=InTmem(_matrix(p, p), Float32.width // from_tmem.dtype.width),
        p_smem=InSmem(_matrix(shared.outer, shared), swizzle.num_bits, swizzle.num_base, swizzle.num_shift),
        loads=_thread_parts(tcgen05.Ld32x32bOp, s, Float32),
        stores=_thread_parts(tcgen05.St32x32bOp, p, from_tmem.dtype),
    )


def describe(tiles: list[Tile]) -> list[Layouts]:
    """The layouts of each tile. They exist only while the DSL traces a function, so this compiles an empty one."""
    answers: list[Layouts] = []

    def trace() -> None:
        answers.extend(map(_describe, tiles))

    cute.compile(cute.jit(trace))
    return answers
