"""The arguments of every generated kernel, and their stand-ins for compiling with no GPU.

    fwd(q, k, v, o, lse, scale, store_lse, sm_count)

Q, K, V and O are (batch, seq, heads, hd) with any strides that TMA can follow: the last is 1, and the others and the
address are multiples of 16 bytes. LSE is float32 (batch, heads, seq), and is not touched when `store_lse` is 0.
`scale` is positive. The kernel runs on the stream that tvm-ffi holds as current, which is torch's.
"""

from typing import Any

import cutlass
from cutlass import cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from fmhatune_kernels.problem import Spec


def element_type(spec: Spec) -> Any:
    return {"bf16": cutlass.BFloat16, "fp16": cutlass.Float16}[spec.dtype]


def fake_arguments(spec: Spec) -> tuple[Any, ...]:
    """Sizes that must agree share a symbol, so the generated host code refuses tensors that do not."""
    batch, seq, seq_k, heads, kv_heads = (cute.sym_int() for _ in range(5))

    def operand(length: Any, head_count: Any) -> Any:
        strides = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
        return make_fake_tensor(element_type(spec), (batch, length, head_count, spec.hd), strides, assumed_align=16)

    lse_shape = tuple(cute.sym_int() for _ in range(3))
    lse = make_fake_tensor(cutlass.Float32, lse_shape, (cute.sym_int64(), cute.sym_int64(), 1), assumed_align=4)
    tensors = (operand(seq, heads), operand(seq_k, kv_heads), operand(seq_k, kv_heads), operand(seq, heads), lse)
    scalars = (cutlass.Float32(1), cutlass.Int32(0), cutlass.Int32(1))
    return (*tensors, *scalars, make_fake_stream(use_tvm_ffi_env_stream=True))
