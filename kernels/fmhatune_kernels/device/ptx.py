"""Inline PTX on registers and raw addresses: for instructions that the DSL lacks, and rows that follow no layout."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm

LANES = 32
_LINE_BYTES = 128


def _constraint(kind: Any) -> str:
    return "f" if kind is Float32 else "l" if kind.width == 64 else "r"


def ptx(text: str, results: Sequence[Any], *operands: Any, pure: bool = False) -> list[Any]:
    """Emits `text`, where $0, $1 and so on are the results, of these types, and then the operands.

    Unless it is `pure`, it keeps its place among other such instructions and among memory accesses.
    """
    constraints = [f"={_constraint(kind)}" for kind in results] + [_constraint(type(each)) for each in operands]
    types = [kind.mlir_type for kind in results]
    joined = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, types))})>") if types[1:] else next(iter(types), None)
    made = llvm.inline_asm(
        joined,
        [each.ir_value() for each in operands],
        text,
        ",".join(constraints + ([] if pure else ["~{memory}"])),
        has_side_effects=not pure,
    )
    if len(results) <= 1:
        return [kind(made) for kind in results]
    return [kind(llvm.extractvalue(kind.mlir_type, made, [index])) for index, kind in enumerate(results)]


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + index}" for index in range(count))
    return f"{{{names}}}" if count > 1 else names


def _access(count: int) -> str:
    return f".v{count}.b32" if count > 1 else ".b32"


def address_of(tensor: cute.Tensor, *indices: Any) -> Int64:
    """The address of an element of a global tensor, in 64 bits throughout. Indices that are left out are 0."""
    elements = sum(Int64(index) * Int64(stride) for index, stride in zip(indices, tensor.stride, strict=False))
    return Int64(tensor.iterator.toint()) + elements * (tensor.element_type.width // 8)


def load(space: str, address: Any, kind: Any, count: int = 1) -> list[Any]:
    return ptx(f"ld.{space}{_access(count)} {_registers(0, count)}, [${count}];", [kind] * count, address)


def load_if(condition: Boolean, space: str, address: Any, *otherwise: Any) -> list[Any]:
    """As many words as `otherwise` has, or those very values. The address matters only under the condition."""
    count = len(otherwise)
    moves = " ".join(f"mov.b32 ${index}, ${count + 2 + index};" for index in range(count))
    access = f"@on ld.{space}{_access(count)} {_registers(0, count)}, [${count}];"
    text = f"{{ .reg .pred on; setp.ne.b32 on, ${count + 1}, 0; {moves} {access} }}"
    return ptx(text, [type(each) for each in otherwise], address, Int32(condition), *otherwise)


def store(space: str, address: Any, *words: Any) -> None:
    ptx(f"st.{space}{_access(len(words))} [$0], {_registers(1, len(words))};", [], address, *words)


def prefetch_if(condition: Boolean, address: Int64) -> None:
    ptx("{ .reg .pred on; setp.ne.b32 on, $1, 0; @on prefetch.global.L2 [$0]; }", [], address, Int32(condition))


def prefetch_line(tensor: cute.Tensor, line: Int32) -> None:
    """Asks the L2 for the 128 bytes of this number, if the tensor reaches so far."""
    address = address_of(tensor) + Int64(line) * _LINE_BYTES
    prefetch_if(address <= address_of(tensor, *(size - 1 for size in tensor.shape)), address)


def pack(dtype: str, low: Float32, high: Float32) -> Int32:
    """Two floats, rounded to bf16 or fp16, in one register."""
    kind = {"bf16": "bf16x2", "fp16": "f16x2"}[dtype]
    return ptx(f"cvt.rn.{kind}.f32 $0, $2, $1;", [Int32], low, high, pure=True)[0]


def unpack(dtype: str, pair: Int32) -> list[Float32]:
    """The two bf16 or fp16 numbers of a register, as floats."""
    if dtype == "bf16":
        return [as_float(pair << 16), as_float(pair & -(2**16))]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return ptx(text, [Float32, Float32], pair, pure=True)


def divide(number: Any, divisor: Any) -> Any:
    """The quotient of two numbers that are not negative, in the first one's type. The DSL's `//` handles signs too."""
    kind = type(number)
    return kind(arith.divui(number.ir_value(), kind(divisor).ir_value()))


def ceil_div(number: Any, divisor: Any) -> Any:
    return divide(number + type(number)(divisor - 1), divisor)


def bits_from(first: Int32) -> Uint32:
    """A word whose bits from number `first` on are set. `first` may be negative, or over 32."""
    text = "{ .reg .b32 first; max.s32 first, $1, 0; shl.b32 $0, 0xffffffff, first; }"
    return ptx(text, [Uint32], first, pure=True)[0]


def as_float(bits: Int32) -> Float32:
    return Float32(llvm.bitcast(Float32.mlir_type, bits.ir_value()))


def as_bits(value: Float32) -> Int32:
    return Int32(llvm.bitcast(Int32.mlir_type, value.ir_value()))


def wait_for_earlier_launches() -> None:
    """With programmatic dependent launch, a kernel starts early and must call this before it touches their data."""
    ptx("griddepcontrol.wait;", [])


def let_next_launch_start() -> None:
    ptx("griddepcontrol.launch_dependents;", [])
