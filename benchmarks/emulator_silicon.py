"""Runs each kernel of a bundle on the GPU and in the emulator, on the same inputs, and compares the outputs.

python benchmarks/emulator_silicon.py tests.bundle
"""

import itertools
import sys
from pathlib import Path

import torch

from fmhatune import machine
from fmhatune.build.artifact import Artifact
from fmhatune.build.bundle import Bundle
from fmhatune.check.cases import Case, make_inputs
from fmhatune.errors import UsageError
from fmhatune.records import Variant
from fmhatune.runtime.arguments import make_call
from fmhatune.runtime.emulated import EmulatedKernel
from fmhatune.runtime.library import GpuKernel
from fmhatune_kernels.problem import DTYPES, HEAD_SIZES, Problem, Spec

TARGET = 0.001


def difference(artifact: Artifact) -> tuple[float, float]:
    """The relative L2 difference of the two outputs, and the share of their elements that are bit for bit the same."""
    spec = artifact.variant.spec
    problem = Problem(spec.hd, 555, 777, 1, 2, 1, spec.dtype, spec.causal)
    q, k, v = make_inputs(Case("", problem), torch.device("cpu"))
    emulated, real = make_call(problem, q, k, v, None), make_call(problem, q.cuda(), k.cuda(), v.cuda(), None)
    EmulatedKernel(artifact.folder)(emulated)
    GpuKernel(artifact.folder)(real)
    ours, theirs = emulated.o.double(), real.o.cpu().double()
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
