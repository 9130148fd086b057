"""The inputs that the gate tries."""

from dataclasses import dataclass, replace

import torch

from fmhatune_kernels.problem import Problem, Spec

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMEM_BYTES, _WIDEST_TILE = 232_448, 256


@dataclass(frozen=True)
class Case:
    """A small `sm_count` makes a persistent block take several tiles. By default it is the card's."""

    name: str
    problem: Problem
    sm_count: int | None = None
    strided: bool = False
    extreme: bool = False
    scale: float | None = None

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.problem.hd**-0.5)


def hard_cases(spec: Spec) -> list[Case]:
    """Small enough for the emulator. No length is a multiple of a tile."""
    base = Problem(spec.hd, 1, 1, 1, 1, 1, spec.dtype, spec.causal, lse=True)
    # More keys than shared memory can hold, so that the deepest pipeline wraps within a tile.
    wrapping = _SMEM_BYTES // (4 * spec.hd) + _WIDEST_TILE + 7
    grouped = replace(base, seq=77, seq_k=141, batch=2, heads=4, kv_heads=2)
    return [
        Case("long and ragged", replace(base, seq=269, seq_k=wrapping), sm_count=2),
        Case("strided, grouped heads", grouped, sm_count=3, strided=True, scale=0.2),
        Case("more queries than keys", replace(base, seq=587, seq_k=259), sm_count=2),
        Case("extreme scores", replace(base, seq=70, seq_k=531), extreme=True, scale=0.125),
        Case("one query, no LSE", replace(base, seq_k=3, lse=False)),
    ]


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> list[torch.Tensor]:
    problem, generator = case.problem, torch.Generator(device).manual_seed(seed)
    queries = (problem.batch, problem.seq, problem.heads, problem.hd)
    keys = (problem.batch, problem.seq_k, problem.kv_heads, problem.hd)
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
