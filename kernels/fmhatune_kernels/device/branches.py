"""Run-time branches and loops for plain Python functions, whose own `if` and `for` the DSL does not trace."""

import cutlass
from cutlass import Boolean, Int32, cute


@cute.jit
def when(condition: Boolean, action: cutlass.Constexpr) -> None:
    if condition:
        action()


@cute.jit
def either(condition: Boolean, action: cutlass.Constexpr, otherwise: cutlass.Constexpr) -> None:
    if condition:
        action()
    else:
        otherwise()


@cute.jit
def for_each(start: Int32, end: Int32, action: cutlass.Constexpr) -> None:
    for index in cutlass.range(start, end, unroll=1):
        action(index)
