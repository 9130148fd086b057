"""Runs other people's kernels, unmodified, in the emulator, and compares their outputs with torch's in float32.

    pip install -e '.[subjects]'
    python benchmarks/emulator_others.py [--strict] [PATTERN ...]

A pattern such as 'fa4-*' chooses among the subjects. Each runs with six seeds. Exits 1 on an error over 0.005, or on a
finding other than those that docs/emulator.md lists as true of the kernel. `--strict` also prints what a strict run
finds, which decides nothing. The first run compiles the kernels into the cache.
"""

import argparse
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch

import torch
from emulator_dsl import Device
from emulator_others_attention import Fa4Backward, Fa4Decode, Fa4Packed, Fa4PackedBackward, NvidiaForward
from emulator_others_triton import TritonMatmul

from fmhatune.emulator import Finding

TOLERANCE = 0.005
SEEDS = range(6)
SUBJECTS = {
    "nvidia-forward-pair": NvidiaForward("sm100", 128, heads=4),
    "nvidia-forward-causal": NvidiaForward("sm100", 128, causal=True, heads=4, ctas=1),
    "fa4-packed-sm100": Fa4Packed("sm100", 128, causal=True, heads=4),
    "fa4-packed-sm90": Fa4Packed("sm90", 128, causal=True),
    "fa4-decode-sm100": Fa4Decode("sm100", 128, heads=8, splits=3),
    "fa4-decode-sm90": Fa4Decode("sm90", 128, heads=8),
    "fa4-backward-sm100-pair": Fa4Backward("sm100", 128, causal=True),
    "fa4-backward-sm100": Fa4Backward("sm100", 64, kv_heads=1, deterministic=True),
    "fa4-backward-sm100-packed": Fa4PackedBackward("sm100", 64, causal=True),
    "fa4-backward-sm90": Fa4Backward("sm90", 128, causal=True, kv_heads=1),
    "triton-specialized-sm100": TritonMatmul("sm100", (128, 128, 64), "host descriptors"),
    "triton-specialized-sm100-persistent": TritonMatmul("sm100", (128, 256, 64), "device descriptors"),
    "triton-specialized-sm90-persistent": TritonMatmul("sm90", (128, 128, 64), "device descriptors"),
    "triton-small-sm100": TritonMatmul("sm100", (16, 16, 16), "pointers"),
    "triton-small-sm90": TritonMatmul("sm90", (32, 32, 32), "pointers", "fp16"),
    "triton-small-tf32": TritonMatmul("sm90", (32, 16, 16), "pointers", "fp32"),
}
# Findings that are true of a kernel: a pattern of subjects, and a regular expression of "kind: message".
TRUE_FINDINGS = (
    ("fa4-decode-sm100", r"^barrier: .* arrives at named barrier [67] again"),
    ("fa4-decode-*", r"^race: .* can exit before .*`cp\.async\.cg\.shared`"),
    ("fa4-backward-sm100*", r"^race: .* can exit before the read .*`cp\.async\.bulk\.tensor`"),
    ("fa4-backward-sm100-pair", r"^race: .* can exit before the barrier operation .*`tcgen05\.commit`"),
)


def _distinct(findings: list[Finding]) -> list[str]:
    """One text for each set of findings that differ only in their numbers."""
    texts = (f"{finding.kind}: {finding.message}" for finding in findings)
    return list({re.sub(r"0x\w+|\d+", "", text): text for text in texts}.values())


def passes(name: str, strict: bool) -> bool:
    torch.set_num_threads(1)
    call = SUBJECTS[name].prepare()
    torch.use_deterministic_algorithms(True)  # `torch.empty` then gives NaN, so an unwritten output shows.
    devices = [Device(seed) for seed in SEEDS]
    errors = [(got.float() - right).norm() / right.norm() for device in devices for got, right in call(device)]
    worst = float(torch.stack(errors).max())
    found = _distinct([finding for device in devices for finding in device.findings])
    true = [expression for pattern, expression in TRUE_FINDINGS if fnmatch(name, pattern)]
    unexpected = [text for text in found if not any(re.search(expression, text) for expression in true)]
    print(f"{name}: {devices[0].launches} launches, error at most {worst:.4f}, {len(found)} findings")
    for text in found:
        print(f"  {'unexpected' if text in unexpected else 'known'}: {text}")
    if strict:
        device = Device(strict=True)
        call(device)
        for text in _distinct(device.findings):
            print(f"  strict: {text}")
    sys.stdout.flush()
    return worst < TOLERANCE and not unexpected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--strict", action="store_true")
    options = parser.parse_args()
    names = [name for name in SUBJECTS if any(fnmatch(name, pattern) for pattern in options.patterns)]
    if not names:
        parser.error(f"no subject matches; they are {', '.join(SUBJECTS)}")
    # Each subject gets a process, since the packages patch the DSL and read the architecture once.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = list(pool.map(passes, names, [options.strict] * len(names)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
