"""A cubin's instructions, with the stall counts and scoreboards by which ptxas orders them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from fmhatune.emulator.clock.cubin import disassemble, resources
from fmhatune.errors import UsageError

_CONTROL_SHIFT = 41  # In the instruction's upper 64 bits.
_LINE = re.compile(
    r"^(?P<label>[.$\w]+):$|^\s+/\*[0-9a-f]+\*/\s+(?:@(?P<guard>\S+) )?(?P<opcode>[\w.]+) ?(?P<operands>[^;]*);"
    r"[^\n]*\n\s*/\* 0x(?P<upper>\w+) \*/",
    re.MULTILINE,
)


class Op(NamedTuple):
    """One instruction. After it, its warp issues nothing for `stall` cycles.

    It holds one scoreboard until it has written its result and another until it has read its operands, and is itself
    issued only once the scoreboards in the mask `awaits` are free.
    """

    opcode: str
    operands: str
    guard: str | None
    targets: tuple[int, ...]
    stall: int
    yields: bool
    result_scoreboard: int
    operand_scoreboard: int
    awaits: int


@dataclass(frozen=True)
class Sass:
    ops: list[Op]
    registers: int  # Of a thread at launch.
    stack_bytes: int
    static_shared_bytes: int


def _kernel_listing(cubin: bytes, name: str) -> str:
    listing = disassemble(cubin, "--print-instruction-encoding")
    _, found, rest = listing.partition(f"\n.text.{name}:\n")
    if not found:
        raise UsageError(f"the cubin has no kernel {name}")
    return rest.partition("\t.section\t")[0]


def read_sass(cubin: bytes, name: str) -> Sass:
    """The kernel of that name."""
    labels: dict[str, int] = {}
    lines: list[re.Match[str]] = []
    for line in _LINE.finditer(_kernel_listing(cubin, name)):
        if line["label"]:
            labels[line["label"]] = len(lines)
        else:
            lines.append(line)
    ops = []
    for line in lines:
        opcode, operands, control = line["opcode"], line["operands"].strip(), int(line["upper"], 16) >> _CONTROL_SHIFT
        names = re.findall(r"\.L_x_\d+", operands) if opcode.startswith(("BRA", "BRX")) else ()
        ops.append(
            Op(
                opcode,
                operands,
                line["guard"],
                targets=tuple(dict.fromkeys(labels[name] for name in names if labels[name] < len(lines))),
                stall=control & 15,
                yields=not control >> 4 & 1,
                result_scoreboard=control >> 5 & 7,
                operand_scoreboard=control >> 8 & 7,
                awaits=control >> 11 & 63,
            )
        )
    return Sass(ops, *resources(cubin, name))
