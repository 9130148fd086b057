"""A tensor with NaN all around it, so that a stray read spoils the output and a stray write shows."""

import math
from collections.abc import Sequence

import torch

from fmhatune.launch.call import TMA_ALIGNMENT

_GUARD = 2**14  # elements on each side
_ALL_ONES = -1  # NaN in every float format


class Guarded:
    """A tensor inside a larger allocation. A `strided` one has its middle dimensions swapped, and gaps in every one."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, strided: bool = False) -> None:
        stored = list(shape)
        if strided:
            batch, seq, heads, hd = shape
            stored = [batch, heads + 1, seq + 3, hd + TMA_ALIGNMENT // dtype.itemsize]
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
        self.bits = torch.full((math.prod(stored) + 2 * _GUARD,), _ALL_ONES, dtype=bits, device=device)
        self._inside = self.bits[_GUARD:-_GUARD].view(stored)
        if strided:
            self._inside = self._inside[:, :heads, :seq, :hd].transpose(1, 2)
        self.tensor = self._inside.view(dtype)

    def wipe(self) -> None:
        self.bits.fill_(_ALL_ONES)

    def is_blank(self) -> bool:
        return bool((self.bits == _ALL_ONES).all())

    def surroundings_intact(self) -> bool:
        return bool((self.bits != _ALL_ONES).sum() == (self._inside != _ALL_ONES).sum())
