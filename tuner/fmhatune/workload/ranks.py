"""The share of a layer's heads that one tensor-parallel rank has."""

from collections.abc import Mapping
from typing import Any


def of_one_rank(parts: Mapping[str, Any], ranks: int | None) -> dict[str, Any]:
    """A problem's fields on one of the ranks. KV heads are replicated if there are fewer of them than ranks."""
    if ranks is None:
        return dict(parts)
    if "heads" not in parts:
        raise ValueError("--tp divides the heads of --model or --heads: give one of them")
    heads, kv_heads = parts["heads"], parts.get("kv_heads") or parts["heads"]
    if heads % kv_heads:
        raise ValueError(f"heads ({heads}) must be a multiple of kv_heads ({kv_heads})")
    if heads % ranks:
        raise ValueError(f"--tp {ranks} does not divide the {heads} heads")
    if kv_heads % ranks and ranks % kv_heads:
        raise ValueError(f"--tp {ranks} neither divides the {kv_heads} KV heads nor is a multiple of them")
    return {**parts, "heads": heads // ranks, "kv_heads": max(kv_heads // ranks, 1)}
