"""What has been learned of a model's attention layers, and what is still in doubt."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Parts = dict[str, Any]  # Some of a problem's fields.
Layers = list[tuple[Parts, float]]  # Each kind of attention layer, with its share of the layers.


class Reading(NamedTuple):
    """`doubts` has the fields that the user must give, each with the reason why."""

    layers: Layers
    doubts: Mapping[str, str] = MappingProxyType({})


def shape_unknown(reason: str) -> Reading:
    return Reading([({}, 1.0)], dict.fromkeys(("hd", "heads", "kv_heads", "causal"), reason))
