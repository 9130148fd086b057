"""A compiled Triton kernel and its arguments become a launch."""

import pytest
import torch

from fmhatune import emulator

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
TensorDescriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor


@triton.jit
def scaled_square(source, target, rows, scale, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE
    tile = source.load([row, 0])
    result = tl.make_tensor_descriptor(target, [rows, TILE], [TILE, 1], [TILE, TILE])
    result.store([row, 0], tl.dot(tile, tile) * scale)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    signature = {"source": "tensordesc<fp16[16, 16]>", "target": "*fp32", "rows": "i32", "scale": "fp32"}
    assumptions = {(2,): [["tt.divisibility", 8]]}
    source = triton.compiler.ASTSource(scaled_square, signature | {"TILE": "constexpr"}, {"TILE": 16}, assumptions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32))


@pytest.fixture
def arguments():
    source = torch.randint(-4, 5, (40, 16), generator=torch.Generator().manual_seed(0)).half()
    descriptor = TensorDescriptor.from_tensor(source, [16, 16])
    return {"source": descriptor, "target": torch.zeros(40, 16), "rows": 40, "scale": 0.5}


def test_a_kernel_with_descriptors_runs_and_survives_a_folder(kernel, arguments, tmp_path):
    launch = emulator.triton_launch(kernel, (3,), *arguments.values(), TILE=16)
    emulator.save_launch(launch, tmp_path)
    loaded = emulator.load_launch(tmp_path)
    assert emulator.run(launch).findings == emulator.run(loaded, seed=1).findings == []
    tiles = torch.nn.functional.pad(arguments["source"].base.float(), (0, 0, 0, 8)).view(3, 16, 16)
    assert torch.equal(arguments["target"], (0.5 * tiles @ tiles).flatten(0, 1)[:40])
    assert torch.equal(loaded.tensor("target"), arguments["target"])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"target": torch.zeros(40, 16).half()}, "target was compiled for fp32"),
        ({"target": 0}, "target must be a CPU tensor"),
        ({"source": torch.zeros(40, 16).half()}, "source must be a TensorDescriptor"),
        ({"source": TensorDescriptor.from_tensor(torch.zeros(40, 16).half(), [32, 16])}, "compiled for the block"),
        ({"rows": 1 << 31}, "rows was compiled for i32"),
        ({"rows": 36}, "a multiple of 8"),
        ({"TILE": 32}, "TILE was compiled as 16"),
        ({"num_warps": 4}, "the kernel takes source, target"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(kernel, arguments, change, said):
    with pytest.raises(ValueError, match=said):
        emulator.triton_launch(kernel, (3,), **arguments | change)


def test_a_missing_argument_and_an_uncompiled_kernel_are_refused(kernel, arguments):
    with pytest.raises(ValueError, match="target is missing"):
        emulator.triton_launch(kernel, (3,), arguments["source"])
    with pytest.raises(ValueError, match=r"triton\.compile"):
        emulator.triton_launch(scaled_square, (3,), **arguments)
