"""The problem by which a kernel is chosen for a call whose lengths keep changing. Lengths count as powers of 2."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fmhatune.operations.forward.arguments import Options, count_prompts, head_fields
from fmhatune_kernels.declaration import MAX_LENGTH, checked_flag
from fmhatune_kernels.problem import Problem

_EXACT_QUERIES = 16  # So few queries decide the tile, and so are not rounded.
_MOST_PACKED_SEQUENCES, _MOST_PACKED_KEYS = 2**10, 2**19  # A packed problem holds their product, and no more.


class SizeClass(NamedTuple):
    """`decodes` is None unless the queries are packed."""

    batch: int
    seq: int
    seq_k: int
    decodes: int | None


def _rounded_up(size: int) -> int:
    return min(1 << max(size - 1, 0).bit_length(), MAX_LENGTH)


def size_class(values: Mapping[str, Any], longest: int | None) -> SizeClass:
    """The class of a call's `named_values`. `longest` is what the caller says of a packed batch's queries."""
    (batch, seq, _, _), capacity, decodes = values["q"].shape, values["k"].shape[1], None
    if "page_table" in values:
        capacity *= values["page_table"].shape[1]
    if "starts_q" in values:
        batch, total = len(values["starts_q"]) - 1, seq
        seq = max(total - batch + 1, 1) if longest is None else min(int(longest), total)
        if seq > _EXACT_QUERIES:
            prompts = _rounded_up(count_prompts(batch, total, seq))
            decodes = max(_rounded_up(batch) - prompts, 0)
    return SizeClass(
        _rounded_up(batch), max(seq, 1) if seq <= _EXACT_QUERIES else _rounded_up(seq), _rounded_up(capacity), decodes
    )


def problem_of(values: Mapping[str, Any], options: Options, sizes: SizeClass, dtype: str, cache: bool) -> Problem:
    """Checks the options, and gives the problem that stands for the calls of a class."""
    batch, seq, seq_k, decodes = sizes
    if decodes is not None:
        batch, seq, seq_k = min(batch, _MOST_PACKED_SEQUENCES), *(min(n, _MOST_PACKED_KEYS) for n in (seq, seq_k))
        decodes = max(batch - (sizes.batch - decodes), 0)
    window: Any = options.window
    return Problem(
        **head_fields(values),
        seq=seq,
        seq_k=seq_k,
        batch=batch,
        dtype=dtype,
        causal=checked_flag("causal", options.causal),
        lse=bool(options.lse),
        window=window,
        softcap=options.softcap,
        varlen=decodes is not None,
        decodes=decodes or None,
        page_size=min(max(values["k"].shape[1], 1), MAX_LENGTH) if cache else None,
        kv_dtype="fp8" if values["k"].dtype != values["q"].dtype else None,
    )
