"""The inputs on which the gate tries a forward kernel."""

import math
from dataclasses import replace
from typing import Any

import torch

from fmhatune.emulator.launch import untouched_zeros
from fmhatune.launch.call import DTYPES
from fmhatune.operations.forward.arguments import scalars_of
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import FIELDS, Problem, Spec, Window

_SMEM_BYTES, _WIDEST_TILE = 232_448, 256
_EXTREME_SINKS = [3.0, -math.inf, 50_000.0, -50_000.0]  # among the scores, absent, over them all and under them all


def problem_for(spec: Spec, seq: int, seq_k: int, window: Window, softcap: float) -> Problem:
    """A problem of one head that the spec's kernels take. It has the window and the cap only if the spec does."""
    extras = (window if spec.window else None, softcap if spec.softcap else None, spec.varlen)
    later = {name: getattr(spec, name) for name in spec.later_features if name in FIELDS}
    return Problem(spec.hd, seq, seq_k, 1, 1, 1, spec.dtype, spec.causal, True, *extras, **later)


def hard_cases(spec: Spec) -> list[Case]:
    """Cases that are small enough for the emulator. No length is a multiple of a tile."""
    # More keys than shared memory can hold, so that the deepest pipeline wraps within a tile.
    narrower = replace(spec, hd=min(spec.hd, spec.head_size_v))
    wrapping = _SMEM_BYTES // (4 * narrower.usual_hd) + _WIDEST_TILE + 7
    grouped = replace(problem_for(spec, 77, 141, (37, 5), 1.5), batch=2, heads=4, kv_heads=2)
    cases = [
        Case("long and ragged", problem_for(spec, 269, wrapping, (wrapping - 150, 40), 3.0), sm_count=2),
        Case("strided, grouped heads", grouped, sm_count=3, strided=True, scale=0.2),
        Case("more queries than keys", problem_for(spec, 587, 259, (100, -1), 1e6), sm_count=2),
        Case("extreme scores", problem_for(spec, 70, 531, (400, 20), 50.0), extreme=True, scale=0.125),
        Case("one query, no LSE", replace(problem_for(spec, 1, 3, (1, 0), 0.5), lse=False)),
        # Tiles of packed heads cut through a token, and there are so few of them that their keys are split.
        Case("a chunk in groups of three", replace(problem_for(spec, 45, 1100, (1050, 9), 3.0), heads=3), sm_count=5),
    ]
    if spec.window:
        cases.append(Case("a window of one key", problem_for(spec, 300, 901, (0, 0), 3.0), sm_count=2))
    if spec.sinks:
        each_head = replace(problem_for(spec, 150, 140, (60, 3), 5.0), heads=len(_EXTREME_SINKS))
        cases.append(Case("extreme sinks", each_head, sm_count=2, extreme=True, scale=0.125))
    if spec.varlen:
        # More sequences than a warp has lanes, so that finding a tile's takes two rounds.
        packing = ((0, 0), (263, 131), (5, 0), (0, 9), (65, 300), *((n % 3, n % 4) for n in range(30)), (0, 0))
        cases.append(Case("empty sequences", problem_for(spec, 263, 300, (90, 7), 3.0), sm_count=3, packing=packing))
    return cases


def make_sinks(case: Case, generator: torch.Generator) -> torch.Tensor:
    """A sink near the logarithm of the number of keys takes a fair share of a row."""
    heads = case.problem.heads
    sinks = math.log(case.problem.seq_k) + torch.randn(heads, generator=generator, device=generator.device)
    return sinks.new_tensor(_EXTREME_SINKS * heads)[:heads] if case.extreme else sinks


def make_rows(case: Case, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Normal values of the problem's type, or zeros in a blank case."""
    dtype = DTYPES[case.problem.dtype]
    if case.blank:
        return untouched_zeros(shape, dtype)
    return torch.randn(shape, generator=generator, device=generator.device, dtype=dtype)


def make_call(case: Case, device: torch.device) -> dict[str, Any]:
    """Seeded random inputs for the case, and its scalars."""
    problem, generator = case.problem, torch.Generator(device).manual_seed(0)
    totals = [(1, starts[-1]) for starts in case.starts]
    queries, keys = totals or [(problem.batch, problem.seq), (problem.batch, problem.seq_k)]
    shapes = {
        "q": (*queries, problem.heads, problem.hd),
        "k": (*keys, problem.kv_heads, problem.hd),
        "v": (*keys, problem.kv_heads, problem.spec.head_size_v),
    }
    inputs = {name: make_rows(case, shape, generator) for name, shape in shapes.items()}
    if case.extreme:
        make_extreme(inputs["q"].round_(), inputs["k"].round_())
    if problem.sinks:
        inputs["sinks"] = make_sinks(case, generator)
    for name, starts in zip(("starts_q", "starts_k"), case.starts, strict=False):
        inputs[name] = torch.tensor(starts, dtype=torch.int32, device=device)
    return {**inputs, **scalars_of(problem, case.scale), "sm_count": case.sm_count}


def make_extreme(q: torch.Tensor, k: torch.Tensor) -> None:
    """Changes Q and K so that scores climb or fall along the keys, gently or steeply, around 0 and ±32,768.

    All are whole numbers before scaling, so float32 holds them exactly and rounding cannot be blamed.
    """
    row, key = torch.arange(q.shape[1], device=q.device), torch.arange(k.shape[1], device=k.device)
    k[..., 0] = (key * 256 // k.shape[1])[:, None]
    q[..., 0] = q.new_tensor([0, 1, -1, 64, -64])[row % 5, None]
    k[..., 1] = 512
    q[..., 1] = q.new_tensor([0, 512, -512])[row % 3, None]
