"""Compiles what the GPU tests need: `python tests/gpu/make_bundle.py sm90 tests.bundle`.

The faulty kernels are another generator's, so for SM90 it writes tests.faulty.bundle too.
"""

import sys
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fmhatune.build.bundle import write_bundle
from fmhatune.build.provider import fetch_all, open_provider
from fmhatune.cli.main import run
from support.backward_samples import more, paths
from support.samples import FAULTY, for_a_cache, gpu_sample

if __name__ == "__main__":
    arch, out = sys.argv[1:]
    with closing(open_provider()) as provider:
        variants = [*gpu_sample(arch), *for_a_cache(arch), *paths(arch), *more(arch)]
        write_bundle(Path(out), provider, fetch_all(provider, variants))
    if arch == "sm90":
        faulty = ["--family", str(FAULTY), "--out", str(Path(out).with_suffix(".faulty.bundle"))]
        sys.exit(run(["build", "--hd", "64", "--seq", "256", "--batch", "1", "--heads", "2", "--all", *faulty]))
