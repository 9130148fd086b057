"""A kernel's entry point in the DSL, made from its signature, and stand-in arguments for compiling with no GPU.

`fmhatune_kernels.signature` names the arguments. For the forward operation they are:

    fwd(q, k, v, o, lse, scale, store_lse, sm_count, stream)
    fwd(q, k, v, o, lse, scale, store_lse, sm_count, left, right, softcap, starts_q, starts_k, stream)

The second form is that of a kernel with a window, a soft cap or a packed batch. It ignores the arguments of those
that it lacks. The arguments of later features, and then the family's workspace, stand just before the stream.

Q and K are (batch, seq, heads, hd), and V and O end in `head_size_v`. They have any strides that TMA can follow: the
last is 1, and the others and the address are multiples of 16 bytes. LSE is float32 (batch, heads, seq), and is not
touched when `store_lse` is 0.
`scale` is positive. The kernel runs on the stream that tvm-ffi holds as current, which is torch's.

`left` and `right` are the window's, from 0 to 2^29. A packed batch has a batch of 1, and int32 `starts` with each
sequence's first row and then the last one's end. Other kernels get None for those. `sinks` is float32 (heads,).
A kernel that reads a cache takes the arguments of `cache_signature` instead, and a backward kernel those of
`backward_signature`.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from fmhatune_kernels.problem import Spec
from fmhatune_kernels.signature import Argument, Signature, signature_of

_TYPES = {
    "bf16": cutlass.BFloat16,
    "fp16": cutlass.Float16,
    "fp8": cutlass.Float8E4M3FN,
    "float32": Float32,
    "int32": Int32,
}
_TMA_ALIGNMENT = 16  # bytes


class _FirstArguments(NamedTuple):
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


class Given(_FirstArguments):
    """The arguments that the entry point was called with, as attributes.

    As a tuple it holds only the thirteen of the first release, since users' generators unpack it. So pass any other
    argument to a `cute.kernel` by itself.
    """

    sinks: Any = None


def element_type(spec: Spec) -> Any:
    return _TYPES[spec.dtype]


def entry_point(spec: Spec, launch: Callable[[Given, Any], None], workspace: Signature = ()) -> Any:
    """The `cute.jit` function that a generator returns. It calls `launch` with its arguments and the stream."""
    return entry_point_for((*signature_of(spec), *workspace), launch)


def entry_point_for(signature: Signature, launch: Callable[[Given, Any], None]) -> Any:
    """`entry_point` for a family with `arguments` of its own. The signature ends with the workspace."""

    def fwd(*values: Any) -> None:
        *arguments, stream = values
        by_name = {argument.name: value for argument, value in zip(signature, arguments, strict=True)}
        given = Given(**{name: by_name.pop(name, None) for name in Given._fields})
        vars(given).update(by_name)
        launch(given, stream)

    # The DSL takes the entry point's parameters, and the types of its scalars, from here.
    types = {argument.name: _TYPES[argument.dtype] if argument.role == "scalar" else Any for argument in signature}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
        for name, annotation in {**types, "stream": Any}.items()
    ]
    fwd.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return cute.jit(preprocess=False)(fwd)


def fake_arguments(spec: Spec, workspace: Signature = ()) -> tuple[Any, ...]:
    return fakes_for((*signature_of(spec), *workspace))


def fakes_for(signature: Signature) -> tuple[Any, ...]:
    """What the entry point is compiled with. Sizes of one name share a symbol, so the host code checks them."""
    symbols: dict[str, Any] = defaultdict(cute.sym_int)

    def size_of(argument: Argument, size: int | str) -> Any:
        if isinstance(size, int):
            return size
        return cute.sym_int() if argument.condition else symbols[size]

    def fake(argument: Argument) -> Any:
        element = _TYPES[argument.dtype]
        if not argument.is_tensor:
            return element(1) if argument.role == "scalar" else None
        element_bytes = element.width // 8
        alignment = _TMA_ALIGNMENT if argument.aligned else element_bytes
        shape = tuple(size_of(argument, size) for size in argument.shape)
        strides = (*(cute.sym_int64(divisibility=alignment // element_bytes) for _ in shape[1:]), 1)
        return make_fake_tensor(element, shape, strides, assumed_align=alignment)

    return (*map(fake, signature), make_fake_stream(use_tvm_ffi_env_stream=True))
