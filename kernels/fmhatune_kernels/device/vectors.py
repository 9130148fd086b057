"""Copies of 16 bytes, the widest access that a thread has."""

from cutlass import cute

VECTOR = 8  # 16-bit elements


def copy_vector(source: cute.Tensor, target: cute.Tensor) -> None:
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), source.element_type, num_bits_per_copy=128)
    cute.copy(atom, source, target)
