"""Compares the work of the default Blackwell kernels with FlashAttention-4's, for a 128 x 128 tile in steady state.

    python benchmarks/sm100_versus_fa4.py

These are counts, not timings, and need no GPU. Instructions are one warp's pass through the softmax loop in the SASS.
Exponentials and shared-memory bytes are the emulator's counts for a longer run less those for a shorter one, which
leaves out what is done once for each work tile. Exits 1 if a default with P in tensor memory spills, or passes
1.05 times the peer on any count.
"""

import itertools
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sm100_sass import opcode, softmax_loop, stack_bytes

from fmhatune import emulator
from fmhatune.build.compiler import Compiler
from fmhatune.operations.forward.cases import make_call
from fmhatune.operations.operation import Case
from fmhatune.peers import fa4_build
from fmhatune.records import Variant
from fmhatune_kernels.problem import Problem

LIMIT = 1.05
_TILE, _QUERIES, _KEYS = 128, 512, (1024, 2048)

Arguments = Callable[[dict[str, Any]], list[Any]]


class Work(NamedTuple):
    instructions: int
    exponentials: float
    shared_bytes: float


def _totals(folder: Path, arguments: Arguments, problem: Problem, keys: int) -> dict[str, int]:
    case = Case("steady state", Problem(problem.hd, _QUERIES, keys, 1, 1, 1, causal=problem.causal))
    q, k, v, scale = map(make_call(case, torch.device("cpu")).get, ("q", "k", "v", "scale"))
    values = {"q": q, "k": k, "v": v, "o": torch.empty_like(q), "lse": torch.empty(1, 1, _QUERIES)}
    given = arguments({**values, "scale": scale})
    names = [name for name, tensor in values.items() if any(tensor is argument for argument in given)]
    outcome = emulator.run(emulator.capture(folder, given, names), seed=0)
    if outcome.findings:
        raise SystemExit(f"{folder} did not run: {outcome.findings[0].message}")
    return outcome.counts.totals()


def measure(folder: Path, arguments: Arguments, problem: Problem) -> Work:
    loop = softmax_loop(folder)
    if sum(opcode(line) == "LDTM.x32" for line in loop) * 32 != _TILE:
        raise SystemExit(f"a pass through the softmax loop in {folder} is not one tile of {_TILE} keys")
    short, long = (_totals(folder, arguments, problem, keys) for keys in _KEYS)
    tiles = _QUERIES * (_KEYS[1] - _KEYS[0]) / _TILE**2
    work = Work(len(loop), *((long[unit] - short[unit]) / tiles for unit in ("exp", "shared_bytes")))
    if work.exponentials != _TILE * sum(opcode(line) == "MUFU.EX2" for line in loop):
        raise SystemExit(f"the emulator and the SASS of {folder} disagree on a tile's exponentials")
    return work


def _our_arguments(values: dict[str, Any]) -> list[Any]:
    return [*values.values(), 0, 148]


def compare(compiler: Compiler, problem: Problem) -> bool:
    peer = compiler.fetch_fa4("sm100", problem)
    if peer is None:
        raise SystemExit("this needs the peer: pip install 'fmhatune[fa4]'")
    theirs = measure(peer, lambda values: fa4_build.arguments(peer, values), problem)
    label = f"hd {problem.hd:3} {'causal' if problem.causal else 'full':6}"
    print(label, "FA4 ", *(f"{count:8.0f}        " for count in theirs), f"{stack_bytes(peer):6}")
    within = True
    for p_path in ("tmem", "smem"):
        config = compiler.complete("sm100", problem.spec, {"p_path": p_path, "tile_n": _TILE})
        folder = compiler.fetch(Variant("sm100", problem.spec, config)).folder
        ours, spilled = measure(folder, _our_arguments, problem), stack_bytes(folder)
        ratios = [count / other for count, other in zip(ours, theirs, strict=True)]
        cells = (f"{count:8.0f} ({ratio:.3f})" for count, ratio in zip(ours, ratios, strict=True))
        print(label, p_path, *cells, f"{spilled:6}", flush=True)
        within &= p_path == "smem" or (max(ratios) <= LIMIT and not spilled)
    return within


def main() -> int:
    print(" " * 18, *(f"{name:>16}" for name in Work._fields), " stack")
    with closing(Compiler(1)) as compiler:
        # The peer's call holds the number of queries that it was built for.
        shapes = itertools.product((64, 128), (False, True))
        problems = [Problem.of(hd, _QUERIES, 4096, causal=causal) for hd, causal in shapes]
        verdicts = [compare(compiler, problem) for problem in problems]
    print(f"With P in tensor memory: {'all' if all(verdicts) else 'NOT all'} within {LIMIT} times FA4, with no spill.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
