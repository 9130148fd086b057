"""Attention as a function of CPU tensors, by the real kernels in the emulator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmhatune import machine
from fmhatune.runtime import arguments, sources
from fmhatune.runtime.call import Fault
from fmhatune.runtime.emulated import EmulatedKernel


def _check_starts(name: str, starts: Tensor, rows: int) -> None:
    if starts[0] != 0 or starts[-1] > rows or (starts.diff() < 0).any():
        raise ValueError(f"{name} must rise from 0 to at most the {rows} rows that there are")


def emulate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    arch: str = "sm100",
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    config: Any = None,
    seed: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 2**20,
    max_seqlen_k: int = 2**20,
    **others: Any,
) -> Any:
    """Compiles a real kernel and runs its PTX. With `cu_seqlens` the batch is packed. A finding raises RuntimeError."""
    starts: Any = () if cu_seqlens_q is None and cu_seqlens_k is None else (cu_seqlens_q, cu_seqlens_k)
    arguments.require_tensors(q, k, v, packed=bool(starts))
    arguments.refuse(others)
    if q.device != torch.device("cpu"):
        raise ValueError("the emulator takes CPU tensors")
    packing = None
    if starts:
        packing = arguments.packing_of(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        _check_starts("cu_seqlens_q", starts[0], len(q))
        _check_starts("cu_seqlens_k", starts[1], len(k))
        q, k, v = q[None], k[None], v[None]
    problem = arguments.problem_of(q, k, v, arguments.Options(causal, scale, window, softcap, return_lse, packing))
    source, arch = sources.source_named(sources.name_of(config)), machine.resolve_arch(arch)
    call = arguments.make_call(problem, q, k, v, scale, *starts)
    try:
        if not arguments.settle_if_empty(call):
            EmulatedKernel(sources.compiled(source, arch, None, problem), seed)(call)
    except Fault as fault:
        raise RuntimeError(f"the emulator found a fault: {fault}") from None
    o, lse = (call.o[0], call.lse[0]) if starts else (call.o, call.lse)
    return (o, lse) if return_lse else o
