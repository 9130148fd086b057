"""Runs flash-attn-4's forward kernels, unmodified, in the emulator, and compares them with attention in float32.

    python benchmarks/emulator_fa4.py

Each runs on random inputs of a whole and a ragged length, with six seeds. Exits 1 on a finding or an error over 0.005.
"""

import itertools
import sys

import torch
from emulator_subjects import Inputs, fa4

from fmhatune import emulator
from fmhatune.peers.fa4_build import Fa4Spec

TOLERANCE = 0.005
INPUTS = (Inputs(1, 640, 640), Inputs(2, 555, 555))
KERNELS = (
    Fa4Spec("sm100", 64, 640, 640),
    Fa4Spec("sm100", 64, 640, 640, causal=True),
    Fa4Spec("sm100", 128, 640, 640, allow_two_cta=False),
    Fa4Spec("sm100", 128, 640, 640, causal=True),
    Fa4Spec("sm100", 128, 1024, 1024),
    Fa4Spec("sm100", 256, 640, 640),
    Fa4Spec("sm90", 64, 640, 640),
    Fa4Spec("sm90", 128, 640, 640, causal=True),
)


def passes(spec: Fa4Spec) -> bool:
    subjects, errors, findings = fa4(spec, INPUTS), [], []
    for subject, seed in itertools.product(subjects, range(6)):
        subject.clear()
        findings += emulator.run(subject.launch, seed).findings
        errors.append(subject.error())
    kernel = f"{spec.arch}, hd {spec.hd}, causal {spec.causal}, {subjects[0].launch.cluster[0]} CTA"
    print(
        f"{kernel}: error at most {torch.tensor(errors).max():.4f}, {len(findings)} findings", *findings[:1], flush=True
    )
    return not findings and all(error < TOLERANCE for error in errors)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(1 if list(map(passes, KERNELS)).count(False) else 0)
