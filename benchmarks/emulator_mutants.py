"""Plants one fault at a time in a kernel's PTX, and counts how many the emulator finds.

    python benchmarks/emulator_mutants.py [KERNEL ...] [--seeds 3] [--every-mma]

A mutant is found if some seed gives a finding or a wrong output. Exits 1 if under 95% of a kernel's mutants are.
Wrong descriptors are easy to find, so only the first MMA of each GEMM gets them, unless `--every-mma` is given.
The kernels are sm90 and sm100 (the default), fa4-sm90, fa4-sm100 and fa4-sm100-pair.
"""

import argparse
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from emulator_subjects import Inputs, Subject, fa4, ours

from fmhatune import emulator
from fmhatune.peers.fa4_build import Fa4Spec
from fmhatune_kernels.problem import Spec

TARGET, TOLERANCE = 0.95, 0.005
# Between them: tails, several tiles for each CTA, pipelines that wrap, two masked steps in a tile, and rescaling.
INPUTS = (Inputs(1, 258, 640), Inputs(2, 600, 650, uneven=True), Inputs(5, 520, 520))
SUBJECTS: dict[str, Callable[[], list[Subject]]] = {
    "sm90": lambda: ours("sm90", Spec(128, "bf16", True), INPUTS),
    "sm100": lambda: ours("sm100", Spec(128, "bf16", True), INPUTS),
    "fa4-sm90": lambda: fa4(Fa4Spec("sm90", 64, 640, 640), INPUTS),
    "fa4-sm100": lambda: fa4(Fa4Spec("sm100", 64, 640, 640, sm_count=2), INPUTS),
    "fa4-sm100-pair": lambda: fa4(Fa4Spec("sm100", 128, 1024, 1024, sm_count=2), INPUTS),
}

REMOVABLE = {
    "wait": r"(bar|barrier)(\.cta)?\.sync|barrier\.cluster\.wait|\w+.*\.wait_group|tcgen05\.wait",
    "arrive": r"mbarrier\.arrive|(bar|barrier)(\.cta|\.cluster)?\.arrive",
    "commit": r"tcgen05\.commit|\w+.*\.commit_group",
    "fence": r"(\w+\.)?fence",
}
# How each field of a 64-bit matrix descriptor, and of a 32-bit instruction descriptor, is spoiled. `t` holds it.
MATRIX_FIELDS = {
    "start address": "xor.b64 t, t, 2;",
    "stride offset": "shr.u64 u, t, 1; and.b64 u, u, 0x1fff00000000; and.b64 t, t, 0xffffc000ffffffff; or.b64 t, t, u;",
    "swizzle": "xor.b64 t, t, 0xc000000000000000;",
}
INSTRUCTION_FIELDS = {
    "input type": "xor.b32 t, t, 0x480;",
    "transposition of B": "xor.b32 t, t, 0x10000;",
    "N": "sub.u32 t, t, 0x40000;",
}
_STATEMENT = re.compile(r"\s*(@!?[%\w]+\s+)?([a-z][\w.:]*)\s*([^;]*);\s*")
_OPERAND = re.compile(r"\s*(\{[^}]*\}|\[[^\]]*\]|[^,]+)")


@dataclass(frozen=True)
class Statement:
    line: int
    guard: str
    opcode: str
    operands: list[str]

    def with_changed(self, position: int, bits: int, change: str) -> str:
        operands = [*self.operands[:position], "t", *self.operands[position + 1 :]]
        copy = f".reg .b{bits} t, u; mov.b{bits} t, {self.operands[position]};"
        return f"{{ {copy} {change} {self.guard}{self.opcode} {', '.join(operands)}; }}"


@dataclass(frozen=True)
class Mutant:
    kind: str
    what: str
    lines: dict[int, str]  # The new text of each changed line, counted from 0.


def statements(lines: list[str]) -> list[Statement]:
    matches = ((number, _STATEMENT.fullmatch(line)) for number, line in enumerate(lines))
    return [
        Statement(number, match[1] or "", match[2], [operand.strip() for operand in _OPERAND.findall(match[3])])
        for number, match in matches
        if match
    ]


def wait_mutants(code: list[Statement]) -> Iterator[Mutant]:
    """A first attempt and the loop that follows it are one wait."""
    waits: list[list[Statement]] = []
    for test in (statement for statement in code if re.match(r"mbarrier\.(try|test)_wait", statement.opcode)):
        if waits and len(waits[-1]) == 1 and test.line - waits[-1][0].line < 8:
            waits[-1].append(test)
        else:
            waits.append([test])
    for tests in waits:
        passed = {test.line: f"{test.guard}setp.eq.u32 {test.operands[0]}, 0, 0;" for test in tests}
        yield Mutant("wait", "remove mbarrier.try_wait", passed)
        yield Mutant("parity", "flip", {test.line: test.with_changed(2, 32, "xor.b32 t, t, 1;") for test in tests})


def descriptor_mutants(mma: Statement) -> Iterator[Mutant]:
    for position, operand in ((1, "A"), (2, "B")):
        if mma.operands[position][0] not in "{[":
            for name, change in MATRIX_FIELDS.items():
                yield Mutant("descriptor", f"{name} of {operand}", {mma.line: mma.with_changed(position, 64, change)})
    if mma.opcode.startswith("tcgen05"):
        for name, change in INSTRUCTION_FIELDS.items():
            yield Mutant("descriptor", name, {mma.line: mma.with_changed(3, 32, change)})


def mutants(ptx: str, every_mma: bool) -> Iterator[Mutant]:
    code = statements(ptx.split("\n"))
    yield from wait_mutants(code)
    in_gemm = False
    for statement in code:
        for kind, pattern in REMOVABLE.items():
            if re.match(pattern, statement.opcode):
                yield Mutant(kind, f"remove {statement.opcode}", {statement.line: ""})
        if ".expect_tx" in statement.opcode:
            for name, change in (("halve", "shr.u32 t, t, 1;"), ("add 16", "add.u32 t, t, 16;")):
                changed = statement.with_changed(len(statement.operands) - 1, 32, change)
                yield Mutant("byte count", name, {statement.line: changed})
        if re.match(r"wgmma\.mma_async|tcgen05\.mma", statement.opcode):
            if every_mma or not in_gemm:
                yield from descriptor_mutants(statement)
            in_gemm = True
        elif ".commit" in statement.opcode or "_wait" in statement.opcode:
            in_gemm = False


def verdict(subjects: list[Subject], ptx: str, seeds: int, strict: bool) -> str | None:
    """The kind of the first finding, or "wrong output", or nothing."""
    for seed, subject in itertools.product(range(seeds), subjects):
        subject.clear()
        for finding in emulator.run(replace(subject.launch, ptx=ptx), seed, strict=strict).findings:
            return finding.kind
        if not subject.error() < TOLERANCE:
            return "wrong output"
    return None


def measure(name: str, seeds: int, every_mma: bool) -> bool:
    subjects, strict = SUBJECTS[name](), not name.startswith("fa4")
    original = subjects[0].launch.ptx
    if (fault := verdict(subjects, original, seeds, strict)) is not None:
        sys.exit(f"{name} fails as it is: {fault}")
    lines = original.split("\n")
    planted, found, how = Counter[str](), Counter[str](), Counter[str]()
    for mutant in mutants(original, every_mma):
        ptx = "\n".join(mutant.lines.get(number, line) for number, line in enumerate(lines))
        planted[mutant.kind] += 1
        if (fault := verdict(subjects, ptx, seeds, strict)) is None:
            print(f"{name}: survived: {mutant.kind}, {mutant.what}, line {min(mutant.lines) + 1}", flush=True)
        else:
            found[mutant.kind] += 1
            how[fault] += 1
    share = found.total() / planted.total()
    print(f"{name}: found {found.total()} of {planted.total()} ({share:.1%})")
    print("  planted:", ", ".join(f"{kind} {found[kind]}/{count}" for kind, count in planted.items()))
    print("  found as:", ", ".join(f"{kind} {count}" for kind, count in how.most_common()), flush=True)
    return share >= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", default=["sm90", "sm100"], metavar="KERNEL")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--every-mma", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.kernels) - set(SUBJECTS):
        parser.error(f"no kernel {min(unknown)}: choose from {', '.join(SUBJECTS)}")
    torch.set_num_threads(1)
    met = [measure(name, options.seeds, options.every_mma) for name in options.kernels]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
