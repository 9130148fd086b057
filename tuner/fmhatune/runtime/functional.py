"""Attention as a function of tensors."""

import contextlib
import math
from collections.abc import Mapping

import torch

from fmhatune.build.supply import open_supply
from fmhatune.records import Variant
from fmhatune.runtime.call import Call, Fault
from fmhatune.runtime.emulated import EmulatedKernel
from fmhatune_kernels.problem import Problem

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def problem_of(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, lse: bool) -> Problem:
    if not all(isinstance(tensor, torch.Tensor) and tensor.dim() == 4 for tensor in (q, k, v)):
        raise ValueError("q, k and v must be tensors of (batch, seq, heads, hd)")
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must be all bfloat16 or all float16, not {q.dtype}, {k.dtype} and {v.dtype}")
    (batch, seq, heads, hd), (_, seq_k, kv_heads, _) = q.shape, k.shape
    if not k.shape == v.shape == (batch, seq_k, kv_heads, hd):
        raise ValueError(f"the shapes do not agree: q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}")
    return Problem(hd, seq, seq_k, batch, heads, kv_heads, _DTYPES[q.dtype], bool(causal), bool(lse))


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself where TMA can follow its strides, and otherwise a copy."""
    *outer, (_, last) = zip(tensor.shape, tensor.stride(), strict=True)
    regular = last == 1 and all(size == 1 or (step > 0 and step % 8 == 0) for size, step in outer)
    tensor = tensor.detach()
    return tensor if regular and tensor.data_ptr() % 16 == 0 else tensor.clone(memory_format=torch.contiguous_format)


def make_call(problem: Problem, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> Call:
    scale = problem.hd**-0.5 if scale is None else scale
    if not (isinstance(scale, int | float) and 0 < scale < math.inf):
        raise ValueError(f"scale must be a finite number over 0, not {scale!r}")
    lse = q.new_empty((problem.batch, problem.heads, problem.seq) if problem.lse else (1, 1, 1), dtype=torch.float32)
    return Call(_readable(q), _readable(k), _readable(v), q.new_empty(q.shape), lse, float(scale), problem.lse)


def emulate(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    arch: str = "sm100",
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    config: Mapping[str, object] | None = None,
    seed: int = 0,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Compiles a real kernel and runs its PTX on CPU tensors. A finding raises RuntimeError."""
    problem = problem_of(q, k, v, causal, return_lse)
    if any(tensor.device.type != "cpu" for tensor in (q, k, v)):
        raise ValueError("the emulator takes CPU tensors")
    if window is not None or softcap is not None:
        raise ValueError("no kernel has a window or a softcap")
    call = make_call(problem, q, k, v, scale)
    with contextlib.closing(open_supply()) as supply:
        arch = supply.resolve_arch(arch)
        artifact = supply.fetch(Variant(arch, problem.spec, supply.complete(arch, problem.spec, config or {})))
    if artifact.error:
        raise RuntimeError(f"the kernel did not build: {artifact.error}")
    try:
        EmulatedKernel(artifact.folder, seed)(call)
    except Fault as fault:
        raise RuntimeError(f"the emulator found a fault: {fault}") from None
    return (call.o, call.lse) if return_lse else call.o
