"""The stand-ins for the CUDA driver, under host code written by hand."""

import pytest
import torch

from emulator.handmade import tensor_map
from fmhatune import emulator
from fmhatune.emulator.toolchain import compile_into, cxx_compiler

# Takes a pointer, the width of a box and a fill mode. Launches with a tensor map of 20 x 70 bfloat16, 72 apart.
HOST_CODE = """
typedef unsigned long long u64;
int _cuTensorMapEncodeTiled(void*, int, int, u64, u64*, u64*, unsigned*, unsigned*, int, int, int, int);
void cuda_dialect_assert_success(int);
int _cudaLaunchKernelEx(void*, const char*, void**);

int __tvm_ffi_fwd(void* handle, u64 (*arguments)[2]) {
  char map[128];
  u64 sizes[] = {70, 20}, strides[] = {144};
  unsigned box[] = {arguments[1][1], 16}, ones[] = {1, 1}, config[14] = {1, 1, 1, 32, 1, 1};
  int status = _cuTensorMapEncodeTiled(map, 9, 2, arguments[0][1], sizes, strides, box, ones, 0, 2, 0, arguments[2][1]);
  cuda_dialect_assert_success(status);
  void* params[] = {map};
  return _cudaLaunchKernelEx(config, "copy", params);
}
"""


def test_host_code_may_take_pointers_and_ask_the_driver_for_tensor_maps(tmp_path):
    compile_into(tmp_path / "kernel.o", [*cxx_compiler(), "-c", "-fPIC", "-x", "c", "-"], HOST_CODE)
    (tmp_path / "kernel.ptx").write_text(".version 8.8\n.entry copy(.param .align 64 .b8 map[128]) { ret; }")
    source = torch.zeros(20, 72, dtype=torch.bfloat16)[:, :70]

    def capture(width, fill=0):
        return emulator.capture(tmp_path, [emulator.Pointer(source), width, fill], ["source"])

    launch, expected = capture(32), tensor_map(source, (16, 32), 64)
    assert (launch.params, launch.tensor("source").data_ptr()) == ((expected,), source.data_ptr())
    with pytest.raises(ValueError, match=r"cannot have the box \[64, 16\]"):
        capture(64)
    with pytest.raises(ValueError, match="NaN fill"):
        capture(32, fill=1)
    (tmp_path / "kernel.ptx").write_text(".version 8.8\n.entry other() { ret; }")
    with pytest.raises(ValueError, match="launches copy, which"):
        capture(32)
