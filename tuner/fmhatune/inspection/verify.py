"""Compares the tables with what a small kernel does, on a Blackwell GPU or in the emulator. This runs in a worker."""

from collections.abc import Callable
from pathlib import Path

import torch

from fmhatune import emulator
from fmhatune.inspection.layouts import ELEMENT_BYTES, ROWS, InTmem, Layouts
from fmhatune.launch.call import DTYPES
from fmhatune.launch.on_gpu import load_function

_NAMES = ("a", "b", "a_words", "c")


class _Mismatch(Exception):
    pass


def _launch(folder: Path, tensors: list[torch.Tensor], on_gpu: bool) -> list[torch.Tensor]:
    if on_gpu:
        tensors = [tensor.cuda() for tensor in tensors]
        load_function(folder / "kernel.so")(*tensors)
        return [tensor.cpu() for tensor in tensors]
    for finding in emulator.run(emulator.capture(folder, tensors, _NAMES), seed=0, strict=True).findings:
        raise _Mismatch(f"{finding.kind}: {finding.message}")
    return tensors


def _places(place: Callable[[int, int], int], width: int) -> torch.Tensor:
    return torch.tensor([[place(row, column) for column in range(width)] for row in range(ROWS)])


def _tmem_places(layout: InTmem) -> torch.Tensor:
    """Where each element is in a copy of the matrix's columns, taken lane by lane."""

    def place(row: int, column: int) -> int:
        cell = layout.cell(row, column)
        return (cell.lane * layout.columns + cell.column) * layout.packing + cell.half

    return _places(place, layout.matrix.width)


def _expect(what: str, got: torch.Tensor, wanted: torch.Tensor) -> None:
    if len(wrong := (got.float() != wanted.float()).nonzero()):
        raise _Mismatch(f"{what}: {len(wrong)} of {wanted.numel()} values are wrong, first at {wrong[0].tolist()}")


def _check(folder: Path, layouts: Layouts, route: str, on_gpu: bool) -> None:
    """Runs the probe with each element of A set to its row, and again to its column. Both types hold those exactly."""
    tile, dtype = layouts.tile, DTYPES[layouts.tile.dtype]
    n, k = (tile.tile_n, tile.width) if route == "scores" else (tile.width, tile.tile_n)
    c_places = _tmem_places(layouts.s if route == "scores" else layouts.o)
    in_smem = _places(layouts.p_smem.byte_offset, tile.tile_n) // ELEMENT_BYTES
    p_places = {"smem": in_smem, "tmem": _tmem_places(layouts.p_tmem)}.get(route)
    for coordinate in torch.meshgrid(torch.arange(1, ROWS + 1), torch.arange(1, k + 1), indexing="ij"):
        a = coordinate.to(dtype).contiguous()
        for b in _identities(n, k):
            blanks = [torch.full((ROWS, words), torch.nan) for words in (k // 2, n)]
            *_, a_words, c = _launch(folder, [a, b.to(dtype), *blanks], on_gpu)
            _expect("the product with the identity", c.flatten()[c_places], a.float() @ b.T)
            if p_places is not None:
                _expect("P, read at the table's places", a_words.view(dtype).flatten()[p_places], a)


def _identities(n: int, k: int) -> list[torch.Tensor]:
    """(n, k) windows of the identity that between them pass every column of A to every column of C that needs one."""
    windows = [torch.eye(max(n, k)).roll(-first, 0)[:n, :k] for first in range(0, k, n)]
    windows += [torch.eye(n).roll(first, 0)[:, :k] for first in range(k, n, k)]
    return [window.contiguous() for window in windows]


def complaint(folder: Path, layouts: Layouts, route: str, on_gpu: bool) -> str | None:
    try:
        _check(folder, layouts, route, on_gpu)
    except _Mismatch as mismatch:
        return str(mismatch)
    return None
