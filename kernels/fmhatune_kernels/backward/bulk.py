"""Transfers of plain runs of floats, for which the DSL has no short spelling. Sizes are multiples of 16 bytes."""

from cutlass import Int32, Int64, cute

from fmhatune_kernels.device.ptx import ptx


def load(source: cute.Pointer, target: cute.Pointer, size: int, barrier: cute.Pointer) -> None:
    """Has TMA copy `size` bytes from global to shared memory, and count them on an mbarrier. One thread calls it."""
    text = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {size}, [$2];"
    ptx(text, [], Int32(target.toint()), Int64(source.toint()), Int32(barrier.toint()))


def add(source: cute.Pointer, target: cute.Pointer, size: int) -> None:
    """Has TMA add `size` bytes of floats in shared memory to global memory, as one bulk group. A warp calls it."""
    add_once = f"@elected cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], {size};"
    text = f"{{ .reg .pred elected; elect.sync _|elected, -1; {add_once} }}"
    ptx(text, [], Int64(target.toint()), Int32(source.toint()))
    cute.arch.cp_async_bulk_commit_group()


def add_from_registers(values: cute.Tensor, target: cute.Pointer, offset: int) -> None:
    """Adds four floats to global memory, `offset` bytes past `target`, with one atomic instruction."""
    text = f"red.relaxed.gpu.global.add.v4.f32 [$0+{offset}], {{$1, $2, $3, $4}};"
    ptx(text, [], Int64(target.toint()), *(values[index] for index in range(4)))
