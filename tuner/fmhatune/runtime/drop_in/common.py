"""What the functions with other libraries' signatures share: whose kernels they run, and head sizes of any number."""

import os
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from fmhatune.runtime.operator import Attention, load
from fmhatune_kernels.problem import HEAD_SIZE_STEP

_in_use = Attention("")


def use_table(table: str | os.PathLike[str] | None) -> None:
    """Has the drop-in functions, which take no `config`, run an exported table's kernels. None is the shipped ones."""
    global _in_use
    _in_use = Attention("") if table is None else load(table)


def in_use() -> Attention:
    return _in_use


def padded(q: Tensor, k: Tensor, v: Tensor, scale: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
    """The operands with zeros that bring each head to a size that the kernels take, and the scale of the true size."""
    hd, hd_v = q.shape[-1], v.shape[-1]
    if not (hd % HEAD_SIZE_STEP or hd_v % HEAD_SIZE_STEP) or k.shape[-1] != hd or not hd:
        return q, k, v, scale
    q, k, v = (pad(each, (0, -each.shape[-1] % HEAD_SIZE_STEP)) for each in (q, k, v))
    return q, k, v, hd**-0.5 if scale is None else scale


def unpadded(o: Tensor, v: Tensor) -> Tensor:
    return o if o.shape[-1] == v.shape[-1] else o[..., : v.shape[-1]]
