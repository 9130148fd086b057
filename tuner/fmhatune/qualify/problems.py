"""The problems on which a card is qualified."""

from fmhatune.catalog.suites import SUITES
from fmhatune_kernels.problem import Problem

HEADLINE = Problem.of(64, 4096)
# The grid, with the headline's length first and then the longest. Each length starts with the cells that have no mask.
GRID = sorted(SUITES["grid"], key=lambda each: (each.seq != HEADLINE.seq, -each.seq, each.causal, each.hd))
ONE_FOR_EACH_SPEC = [problem for problem in GRID if problem.seq == HEADLINE.seq]
UNMASKED = [problem for problem in ONE_FOR_EACH_SPEC if not problem.causal]

# Packed batches whose O takes 64, 96 and just under 128 KiB. A tensor map that clips a packed store starts before its
# tensor, and some drivers encode the maps of tensors under 128 KiB in a way that can fault there.
PACKED = [Problem.of(64, seq, batch=2, heads=2, causal=True, varlen=True) for seq in (171, 256, 341)]

P_PATH = "p_path"  # the knob that says where the PV GEMM reads P
