"""The inputs on which the gate tries a backward kernel."""

from dataclasses import replace
from typing import Any

import torch

from fmhatune.emulator.launch import untouched_zeros
from fmhatune.operations.backward.arguments import backward_scalars
from fmhatune.operations.forward import checks as forward
from fmhatune.operations.forward.cases import problem_for
from fmhatune.operations.operation import Case
from fmhatune_kernels.problem import Spec


def hard_cases(spec: Spec) -> list[Case]:
    """Cases that are small enough for the emulator. No length is a multiple of a tile."""
    grouped = replace(problem_for(spec, 77, 141, (37, 5), 1.5), batch=2, heads=4, kv_heads=2)
    cases = [
        # Under a causal mask the first 258 queries see no key.
        Case("long and ragged", problem_for(spec, 541, 283, (200, 40), 3.0), sm_count=2),
        Case("strided, grouped heads", grouped, sm_count=3, strided=True, scale=0.2),
        # Under the window no query sees the first 300 keys.
        Case("more keys than queries", replace(problem_for(spec, 139, 539, (100, -1), 1e6), lse=False), sm_count=2),
        Case("extreme scores", problem_for(spec, 70, 171, (140, 20), 50.0), extreme=True, scale=0.125),
        Case("one query", replace(problem_for(spec, 1, 3, (1, 0), 0.5), lse=False)),
    ]
    if spec.window:
        cases.append(Case("a window of one key", problem_for(spec, 200, 301, (0, 0), 3.0), sm_count=2))
    if spec.sinks:
        each_head = replace(problem_for(spec, 70, 60, (40, 3), 5.0), heads=4)
        cases.append(Case("extreme sinks", each_head, sm_count=2, extreme=True, scale=0.125))
    if spec.varlen:
        # More sequences than a warp has lanes, so that finding a tile's takes two rounds.
        short = ((n % 3, n % 4) if n % 5 == 2 else (0, 0) for n in range(30))
        packing = ((0, 0), (163, 131), (5, 0), (0, 9), (65, 200), *short, (0, 0))
        cases.append(Case("empty sequences", problem_for(spec, 163, 200, (90, 7), 3.0), sm_count=3, packing=packing))
    return cases


def make_call(case: Case, device: torch.device) -> dict[str, Any]:
    """The forward pass's inputs, its outputs as a kernel would round them, and seeded gradients for those."""
    call = forward.make_call(case, device)
    if case.blank:
        batch, seq, heads, _ = call["q"].shape
        for name in ("o", "do"):
            call[name] = untouched_zeros((batch, seq, heads, call["v"].shape[-1]), call["q"].dtype)
        for name in ("lse", "dlse") if case.problem.lse else ("lse",):
            call[name] = untouched_zeros((batch, heads, seq), torch.float32)
        return call | backward_scalars(call)
    outputs = forward.right_answer(case, call)
    call |= {"o": outputs.o.to(call["q"].dtype), "lse": outputs.lse.float()}
    generator = torch.Generator(device).manual_seed(1)
    for name in ("o", "lse") if case.problem.lse else ("o",):
        call[f"d{name}"] = torch.empty_like(call[name]).normal_(generator=generator)
    return call | backward_scalars(call)
