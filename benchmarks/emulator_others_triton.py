"""Matmuls that Triton compiles, as subjects of emulator_others.py. The schedule, and so the PTX, is the compiler's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from emulator_dsl import SM_COUNT, Device, Pairs
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from fmhatune import emulator

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


# Each kernel computes C = A Bᵀ.
@triton.jit
def _by_pointers(a, b, c, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        steps = start + tl.arange(0, TILE_K)
        left = tl.load(a + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), 0.0)
        right = tl.load(b + columns * k + steps[:, None], (columns < n) & (steps[:, None] < k), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def _by_host_descriptors(a, b, c, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    row = tl.program_id(0) * TILE_M
    column = tl.program_id(1) * TILE_N
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in tl.range(tl.cdiv(k, TILE_K), warp_specialize=True):
        total = tl.dot(a.load([row, step * TILE_K]), b.load([column, step * TILE_K]).T, total)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def _by_device_descriptors(a, b, c, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE_M, TILE_K])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [TILE_N, TILE_K])
    result = tl.make_tensor_descriptor(c, [m, n], [n, 1], [TILE_M, TILE_N])
    across = tl.cdiv(n, TILE_N)
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, TILE_M) * across, tl.num_programs(0), warp_specialize=True):
        row = tile // across * TILE_M
        column = tile % across * TILE_N
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in range(0, k, TILE_K):
            total = tl.dot(left.load([row, start]), right.load([column, start]).T, total)
        result.store([row, column], total.to(result.dtype))


_KERNELS = {
    "pointers": _by_pointers,
    "host descriptors": _by_host_descriptors,
    "device descriptors": _by_device_descriptors,
}


@dataclass(frozen=True)
class TritonMatmul:
    """A matmul whose tiles overhang the matrices. With descriptors it is warp-specialized."""

    arch: str
    tile: tuple[int, int, int]
    addressing: Literal["pointers", "host descriptors", "device descriptors"]
    element: str = "bf16"

    def _boxes(self) -> dict[str, list[int]]:
        tile_m, tile_n, tile_k = self.tile
        return {"a": [tile_m, tile_k], "b": [tile_n, tile_k], "c": [tile_m, tile_n]}

    def compile(self) -> Any:
        signature = dict.fromkeys("abc", f"*{self.element}") | dict.fromkeys("mnk", "i32")
        aligned = range(6)
        if self.addressing == "host descriptors":
            signature |= {name: f"tensordesc<{self.element}{box}>" for name, box in self._boxes().items()}
            aligned = range(3, 6)
        constants = dict(zip(("TILE_M", "TILE_N", "TILE_K"), self.tile, strict=True))
        signature |= dict.fromkeys(constants, "constexpr")
        attributes = {(position,): [["tt.divisibility", 16]] for position in aligned}
        source = triton.compiler.ASTSource(_KERNELS[self.addressing], signature, constants, attributes)
        return triton.compile(source, GPUTarget("cuda", int(self.arch[2:]), 32), {"num_warps": 4, "num_stages": 3})

    def prepare(self) -> Callable[[Device], Pairs]:
        kernel = self.compile()
        if self.addressing != "pointers" and "ttg.warp_specialize" not in kernel.asm["ttgir"]:
            raise RuntimeError(f"Triton did not specialize the warps of {self}")
        m, n, k = (80, 48, 112) if self.addressing == "pointers" else (400, 528, 336)
        generator = torch.Generator().manual_seed(0)
        a, b = (torch.randn(rows, k, generator=generator).to(_DTYPES[self.element]) for rows in (m, n))
        tiles = (triton.cdiv(m, self.tile[0]), triton.cdiv(n, self.tile[1]))
        grid = (SM_COUNT,) if self.addressing == "device descriptors" else tiles

        def call(device: Device) -> Pairs:
            c = torch.empty(m, n, dtype=a.dtype)
            matrices = [a, b, c]
            if self.addressing == "host descriptors":
                matrices = map(TensorDescriptor.from_tensor, matrices, self._boxes().values())
            device.run(emulator.triton_launch(kernel, grid, *matrices, m, n, k))
            return [(c, a.float() @ b.float().T)]

        return call
