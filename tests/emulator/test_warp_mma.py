"""mma.sync and movmatrix, with fragments laid out by the manual's formulas."""

import pytest
import torch

from emulator.handmade import always, apply, element, launch, registers
from fmhatune import emulator

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "f32": torch.float32}
GROUP, THREAD = torch.arange(32)[:, None] // 4, torch.arange(32)[:, None] % 4


def fragments(a, b, c, inputs):
    """Each lane's elements of A, B and C."""
    i, j, e = torch.arange(a.numel() // 32), torch.arange(b.numel() // 32), torch.arange(4)
    of_c = c[GROUP + 8 * (e // 2), 2 * THREAD + e % 2]
    if inputs == "tf32":
        return a[GROUP + 8 * (i % 2), THREAD + 4 * (i // 2)], b[THREAD + 4 * j, GROUP], of_c
    of_a = a[GROUP + 8 * (i // 2 % 2), 2 * THREAD + i % 2 + 8 * (i // 4)]
    return of_a, b[2 * THREAD + j % 2 + 8 * (j // 2), GROUP], of_c


@pytest.mark.parametrize(
    ("k", "inputs", "result"),
    [(16, "bf16", "f32"), (16, "f16", "f16"), (8, "f16", "f32"), (8, "tf32", "f32"), (4, "tf32", "f32")],
)
def test_a_warp_multiplies_its_fragments(k, inputs, result):
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randint(-8, 9, shape, generator=generator) for shape in ((16, k), (k, 8), (16, 8)))
    types = (inputs, inputs, result)
    tensors = {
        name: part.to(DTYPES[kind]) for name, part, kind in zip("abc", fragments(a, b, c, inputs), types, strict=True)
    }
    body, lists = "", []
    for first, (name, tensor) in zip((0, 4, 8), tensors.items(), strict=True):
        count = tensor[0].nbytes // 4
        body += element(name, 4 * count) + "".join(f"ld.global.b32 %r{first + n}, [%d7+{4 * n}];" for n in range(count))
        lists.append(registers(first, count))
    body += f"mma.sync.aligned.m16n8k{k}.row.col.{result}.{inputs}.{inputs}.{result} {lists[2]}, {', '.join(lists)};"
    body += f"st.global.v{count}.b32 [%d7], {lists[2]};"
    outcome = emulator.run(launch(body, **tensors))
    assert (outcome.findings, outcome.counts.totals()["mma_flops"]) == ([], 2 * 16 * 8 * k)
    assert torch.equal(tensors["c"].long(), fragments(a, b, a @ b + c, inputs)[2])
    always("uninitialized", body.replace("ld.global.b32 %r4,", "ld.global.b32 %r20,"), **tensors)


def test_movmatrix_transposes():
    matrix = torch.arange(64, dtype=torch.int16).view(8, 8)
    moved = apply("movmatrix.sync.aligned.m8n8.trans.b16 D, A", torch.int32, matrix.view(torch.int32).flatten())
    assert torch.equal(moved.view(torch.int16).view(8, 8), matrix.T)
