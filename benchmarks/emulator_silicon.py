"""Runs each kernel of a bundle on the GPU and in the emulator, on the same inputs, and compares the outputs.

python benchmarks/emulator_silicon.py tests.bundle
"""

import itertools
import sys
from pathlib import Path

import torch

from fmhatune.build.artifact import Artifact
from fmhatune.build.bundle import Bundle
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.launch.on_gpu import GpuKernel
from fmhatune.operations.forward.cases import make_call
from fmhatune.operations.operation import Case
from fmhatune.records import Variant
from fmhatune_kernels.problem import DTYPES, HEAD_SIZES, Problem, Spec

TARGET = 0.001


def difference(artifact: Artifact) -> tuple[float, float]:
    """The relative L2 difference of the two outputs, and the share of their elements that are bit for bit the same."""
    spec = artifact.variant.spec
    problem = Problem(spec.hd, 555, 777, 1, 2, 1, spec.dtype, spec.causal)
    inputs = make_call(Case("", problem), torch.device("cpu"))
    o = {"cpu": torch.empty_like(inputs["q"]), "cuda": torch.empty_like(inputs["q"], device="cuda")}
    EmulatedKernel(artifact.folder)({**inputs, "o": o["cpu"]})
    GpuKernel(artifact.folder)({**inputs, **{name: inputs[name].cuda() for name in "qkv"}, "o": o["cuda"]})
    ours, theirs = o["cpu"].double(), o["cuda"].cpu().double()
    return float((ours - theirs).norm() / theirs.norm()), float((ours == theirs).double().mean())


def main(path: Path) -> int:
    bundle, found = Bundle(path), []
    arch = bundle.resolve_arch("auto")
    for spec in itertools.starmap(Spec, itertools.product(HEAD_SIZES, DTYPES, (False, True))):
        try:
            space = bundle.space(arch, spec, {})
        except UsageError:
            continue
        found += [difference(bundle.fetch(Variant(arch, spec, space.config(point)))) for point in space.points]
    worst, fewest = max(error for error, _ in found), min(same for _, same in found)
    print(f"{len(found)} variants on the {machine.cards()[0].name}")
    print(f"largest relative difference {worst:.2g} (target: under {TARGET}); at least {fewest:.1%} of elements equal")
    return int(not worst < TARGET)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
