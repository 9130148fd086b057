"""The inputs that the gate tries."""

import itertools
from dataclasses import dataclass, replace

import torch

from fmhatune.runtime.call import Extras, extras_of
from fmhatune_kernels.problem import Problem, Spec, Window

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMEM_BYTES, _WIDEST_TILE = 232_448, 256


@dataclass(frozen=True)
class Case:
    """A small `sm_count` makes a persistent block take several tiles. By default it is the card's.

    `packing` gives a packed batch other lengths than its problem's.
    """

    name: str
    problem: Problem
    sm_count: int | None = None
    strided: bool = False
    extreme: bool = False
    scale: float | None = None
    packing: tuple[tuple[int, int], ...] = ()

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.problem.hd**-0.5)

    @property
    def starts(self) -> list[list[int]]:
        """Of a packed batch's queries, and of its keys."""
        sides = zip(*(self.packing or self.problem.lengths), strict=True) if self.problem.varlen else ()
        return [list(itertools.accumulate(lengths, initial=0)) for lengths in sides]

    def extras(self, device: torch.device) -> Extras | None:
        return extras_of(self.problem, *(torch.tensor(each, dtype=torch.int32, device=device) for each in self.starts))


def problem_for(spec: Spec, seq: int, seq_k: int, window: Window, softcap: float) -> Problem:
    """With the window and the cap only if the kernel has them."""
    extras = (window if spec.window else None, softcap if spec.softcap else None, spec.varlen)
    return Problem(spec.hd, seq, seq_k, 1, 1, 1, spec.dtype, spec.causal, True, *extras)


def hard_cases(spec: Spec) -> list[Case]:
    """Small enough for the emulator. No length is a multiple of a tile."""
    # More keys than shared memory can hold, so that the deepest pipeline wraps within a tile.
    wrapping = _SMEM_BYTES // (4 * spec.usual_hd) + _WIDEST_TILE + 7
    grouped = replace(problem_for(spec, 77, 141, (37, 5), 1.5), batch=2, heads=4, kv_heads=2)
    cases = [
        Case("long and ragged", problem_for(spec, 269, wrapping, (wrapping - 150, 40), 3.0), sm_count=2),
        Case("strided, grouped heads", grouped, sm_count=3, strided=True, scale=0.2),
        Case("more queries than keys", problem_for(spec, 587, 259, (100, -1), 1e6), sm_count=2),
        Case("extreme scores", problem_for(spec, 70, 531, (400, 20), 50.0), extreme=True, scale=0.125),
        Case("one query, no LSE", replace(problem_for(spec, 1, 3, (1, 0), 0.5), lse=False)),
    ]
    if spec.window:
        cases.append(Case("a window of one key", problem_for(spec, 300, 901, (0, 0), 3.0), sm_count=2))
    if spec.varlen:
        # More sequences than a warp has lanes, so that finding a tile's takes two rounds.
        packing = ((0, 0), (263, 131), (5, 0), (0, 9), (65, 300), *((n % 3, n % 4) for n in range(30)), (0, 0))
        cases.append(Case("empty sequences", problem_for(spec, 263, 300, (90, 7), 3.0), sm_count=3, packing=packing))
    return cases


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> list[torch.Tensor]:
    problem, generator = case.problem, torch.Generator(device).manual_seed(seed)
    sizes = [(1, each[-1]) for each in case.starts] or [(problem.batch, problem.seq), (problem.batch, problem.seq_k)]
    queries, keys = (*sizes[0], problem.heads, problem.hd), (*sizes[1], problem.kv_heads, problem.hd)
    dtype = DTYPES[problem.dtype]
    q, k, v = (torch.randn(shape, generator=generator, device=device, dtype=dtype) for shape in (queries, keys, keys))
    if case.extreme:
        _make_extreme(q.round_(), k.round_())
    return [q, k, v]


def _make_extreme(q: torch.Tensor, k: torch.Tensor) -> None:
    """Scores that climb or fall along the keys, gently or steeply, around 0 and ±32,768.

    All are whole numbers before scaling, so float32 holds them exactly and rounding cannot be blamed.
    """
    row, key = torch.arange(q.shape[1], device=q.device), torch.arange(k.shape[1], device=k.device)
    k[..., 0] = (key * 256 // k.shape[1])[:, None]
    q[..., 0] = q.new_tensor([0, 1, -1, 64, -64])[row % 5, None]
    k[..., 1] = 512
    q[..., 1] = q.new_tensor([0, 512, -512])[row % 3, None]
