"""The arguments of every generated kernel, and their stand-ins for compiling with no GPU.

    fwd(q, k, v, o, lse, scale, store_lse, sm_count)
    fwd(q, k, v, o, lse, scale, store_lse, sm_count, left, right, softcap, starts_q, starts_k)     if it has extras

Q, K, V and O are (batch, seq, heads, hd) with any strides that TMA can follow: the last is 1, and the others and the
address are multiples of 16 bytes. LSE is float32 (batch, heads, seq), and is not touched when `store_lse` is 0.
`scale` is positive. The kernel runs on the stream that tvm-ffi holds as current, which is torch's.

`left` and `right` are the window's, from 0 to 2^29. A packed batch has a batch of 1, and int32 `starts` with each
sequence's first row and then the last one's end. Other kernels get None for those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from fmhatune_kernels.problem import Spec


class Given(NamedTuple):
    """What `fwd` was called with."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    o: cute.Tensor
    lse: cute.Tensor
    scale: Float32
    store_lse: Int32
    sm_count: Int32
    left: Any = None
    right: Any = None
    softcap: Any = None
    starts_q: Any = None
    starts_k: Any = None


def element_type(spec: Spec) -> Any:
    return {"bf16": cutlass.BFloat16, "fp16": cutlass.Float16}[spec.dtype]


def entry_point(spec: Spec, launch: Callable[[Given, Any], None]) -> Any:
    """The `fwd` that the spec calls for. `launch` gets its arguments and the stream."""

    @cute.jit
    def plain(
        q: Any, k: Any, v: Any, o: Any, lse: Any, scale: Float32, store_lse: Int32, sm_count: Int32, stream: Any
    ) -> None:
        launch(Given(q, k, v, o, lse, scale, store_lse, sm_count), stream)

    @cute.jit
    def with_extras(
        q: Any,
        k: Any,
        v: Any,
        o: Any,
        lse: Any,
        scale: Float32,
        store_lse: Int32,
        sm_count: Int32,
        left: Int32,
        right: Int32,
        softcap: Float32,
        starts_q: Any,
        starts_k: Any,
        stream: Any,
    ) -> None:
        launch(Given(q, k, v, o, lse, scale, store_lse, sm_count, left, right, softcap, starts_q, starts_k), stream)

    return with_extras if spec.has_extras else plain


def fake_arguments(spec: Spec) -> tuple[Any, ...]:
    """Sizes that must agree share a symbol, so the generated host code refuses tensors that do not."""
    batch, seq, seq_k, heads, kv_heads, bounds = (cute.sym_int() for _ in range(6))

    def operand(length: Any, head_count: Any) -> Any:
        strides = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
        return make_fake_tensor(element_type(spec), (batch, length, head_count, spec.hd), strides, assumed_align=16)

    lse_shape = tuple(cute.sym_int() for _ in range(3))
    lse = make_fake_tensor(Float32, lse_shape, (cute.sym_int64(), cute.sym_int64(), 1), assumed_align=4)
    tensors = (operand(seq, heads), operand(seq_k, kv_heads), operand(seq_k, kv_heads), operand(seq, heads), lse)
    starts = [make_fake_tensor(Int32, (bounds,), (1,), assumed_align=4) if spec.varlen else None for _ in "qk"]
    extras = (Int32(0), Int32(0), Float32(1), *starts) if spec.has_extras else ()
    return (*tensors, Float32(1), Int32(0), Int32(1), *extras, make_fake_stream(use_tvm_ffi_env_stream=True))
