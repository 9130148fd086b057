"""A program that builds host code with three launches of two kernels, as kernel.o and kernel.ptx where it is run."""

from pathlib import Path

import cutlass
from cutlass import cute
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream


@cute.kernel
def fill(x: cute.Tensor, value: cutlass.Float32):
    x[cute.arch.thread_idx()[0]] = value


@cute.kernel
def add_and_copy(total: cute.Tensor, x: cute.Tensor, source: cute.Tensor, copy: cute.Tensor):
    thread = cute.arch.thread_idx()[0]
    cute.arch.griddepcontrol_wait()
    total[thread] += x[thread]
    copy[thread] = cute.recast_tensor(source, cutlass.Uint8)[thread]


@cute.jit
def fwd(x, total, source, copy, stream):
    fill(x, cutlass.Float32(3)).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)
    for threads in (32, 16):
        kernel = add_and_copy(total, x, source, copy)
        kernel.launch(grid=(1, 1, 1), block=(threads, 1, 1), stream=stream, use_pdl=threads == 16)


if __name__ == "__main__":
    types = (cutlass.Float32, cutlass.Float32, cutlass.Float8E4M3FN, cutlass.Uint8)
    tensors = [make_fake_compact_tensor(element, (32,)) for element in types]
    built = cute.compile(fwd, *tensors, make_fake_stream(use_tvm_ffi_env_stream=True), options="--enable-tvm-ffi")
    Path("kernel.ptx").write_text(built.__ptx__)
    built.export_to_c("kernel.o", function_name="fwd")
