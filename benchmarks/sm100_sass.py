"""Finds a Blackwell attention kernel's softmax loop in its SASS. Needs the nvdisasm that comes with triton."""

import importlib.util
import re
import subprocess
import tempfile
from collections import deque
from pathlib import Path

from fmhatune.build.cubin import embedded_cubin

_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;")


def _tool(name: str, option: str, folder: Path) -> str:
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise SystemExit("this needs triton's CUDA tools: pip install 'fmhatune[fa4]'")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(embedded_cubin((folder / "kernel.o").read_bytes()))
        cubin.flush()
        program = Path(triton.origin).parent / "backends/nvidia/bin" / name
        return subprocess.run([program, option, cubin.name], capture_output=True, text=True, check=True).stdout


def stack_bytes(folder: Path) -> int:
    """A thread's local memory, which is where spills go."""
    return max(int(size) for size in re.findall(r"STACK:(\d+)", _tool("cuobjdump", "-res-usage", folder)))


def opcode(instruction: str) -> str:
    return re.sub(r"^@\S+\s+", "", instruction).split()[0]


def _parse(sass: str) -> tuple[list[str], list[list[int]]]:
    """The instructions, and for each those that can follow it."""
    code: list[str] = []
    labels: dict[str, int] = {}
    for line in sass.splitlines():
        if line.startswith(".L"):
            labels[line.rstrip(": ")] = len(code)
        elif found := _INSTRUCTION.match(line):
            code.append(found[1])
    successors = []
    for index, instruction in enumerate(code):
        name = opcode(instruction).split(".")[0]
        targets = [labels[label] for label in re.findall(r"\.L\w+", instruction)] if name == "BRA" else []
        conditional = instruction.startswith("@") or "," in instruction
        goes_on = conditional or name not in ("BRA", "EXIT", "BPT", "RET")
        successors.append([at for at in targets + [index + 1] * goes_on if at < len(code)])
    return code, successors


def _shortest_cycle(successors: list[list[int]], start: int) -> list[int]:
    came_from: dict[int, int] = {}
    queue = deque([start])
    while queue and start not in came_from:
        here = queue.popleft()
        for after in successors[here]:
            if after not in came_from:
                came_from[after] = here
                queue.append(after)
    if start not in came_from:
        return []
    cycle = [came_from[start]]
    while cycle[-1] != start:
        cycle.append(came_from[cycle[-1]])
    return cycle[::-1]


def softmax_loop(folder: Path) -> list[str]:
    """The softmax loop in steady state: the shortest cycle that reads tensor memory and takes a row of exponentials.

    That is the path with no mask, no rescale, and every wait satisfied at its first attempt.
    """
    code, successors = _parse(_tool("nvdisasm", "-c", folder))
    loads = [index for index, instruction in enumerate(code) if opcode(instruction).startswith("LDTM")]
    cycles = [[code[index] for index in _shortest_cycle(successors, load)] for load in loads]
    return min((cycle for cycle in cycles if sum(opcode(line) == "MUFU.EX2" for line in cycle) >= 32), key=len)
