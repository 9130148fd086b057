"""`fmhatune.emulate`: one attention call in the emulator, dense or packed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fmhatune.operations.forward import arguments
from fmhatune.runtime import sources
from fmhatune.runtime.backend import emulating
from fmhatune.runtime.operator import Attention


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
    attend, options = (
        Attention(sources.name_of(config, configs_only=True)),
        (causal, scale, window, softcap, return_lse),
    )
    with emulating(arch, seed):
        if cu_seqlens_q is None and cu_seqlens_k is None:
            return attend(q, k, v, *options, **others)
        starts_q: Any = cu_seqlens_q
        starts_k: Any = cu_seqlens_k
        arguments.require_tensors(q, k, v, packed=True)
        arguments.packing_of(q, starts_q, starts_k, max_seqlen_q, max_seqlen_k)
        _check_starts("cu_seqlens_q", starts_q, len(q))
        _check_starts("cu_seqlens_k", starts_k, len(k))
        return attend.varlen(q, k, v, starts_q, starts_k, max_seqlen_q, max_seqlen_k, *options, **others)
