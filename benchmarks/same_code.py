"""Checks that today's source compiles variants to the same machine code as release fd24972 did.

    python benchmarks/same_code.py [--arch sm90|sm100] [--sample N] [--seed 0] [--jobs N] [--record]

tests/released/machine_code.json holds the release's digests: of every variant in results.db, of SM90 samples with
windows, caps and packed batches, and of a sample of SM100 variants. A variant is the same if its SASS, its resources
and its parameters' layout are. The host code that launches it is compiled for the CPU at hand, so it is compared only
on the model of CPU that recorded it. It needs no GPU, takes about 6 s of one core for each variant that is not in the
cache, and exits 1 if any variant differs.

An edit can change a family's code fingerprint and leave its machine code alone, which would make the stored results
stale for nothing. If no variant differs, `--record` notes in fmhatune_kernels/same_code.json that today's fingerprint
stands for the release's source hash. It takes no `--sample`.
"""

import argparse
import hashlib
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from fmhatune.build.compiler import Compiler
from fmhatune.build.cubin import device_code_digest, launch_code_digest
from fmhatune.catalog.families import family_of
from fmhatune.records import Variant
from fmhatune_kernels.family import SAME_CODE
from fmhatune_kernels.problem import Spec

RELEASED = Path(__file__).parent.parent / "tests" / "released" / "machine_code.json"


def cpu_digest() -> str:
    """A digest of this CPU's model and features, which decide the host code that the DSL generates."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    described = sorted({line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))})
    return hashlib.sha256("\n".join(described).encode()).hexdigest()[:16]


def variant_of(entry: dict[str, Any], knobs: dict[str, list[str]]) -> Variant:
    config = dict(zip(knobs[entry["arch"]], entry["config"], strict=True))
    return Variant(entry["arch"], Spec(**entry["spec"]), config)


def differences(compiler: Compiler, variant: Variant, entry: dict[str, Any], with_host: bool) -> list[str]:
    """The parts of a variant that differ from the release's `entry`."""
    artifact = compiler.fetch(variant)
    if artifact.error:
        return [f"build ({artifact.error})"]
    host_object = (artifact.folder / "kernel.o").read_bytes()
    today = {"device": device_code_digest(host_object), "smem": artifact.resources.smem_bytes}
    if with_host:
        today["host"] = launch_code_digest(host_object)
    return [part for part, value in today.items() if value != entry[part]]


def record(arch: str, source_hash: str) -> None:
    """Makes today's code fingerprint of the architecture's family the only one that stands for that source hash."""
    noted = json.loads(SAME_CODE.read_text())
    others = {fingerprint: source for fingerprint, source in noted.items() if source != source_hash}
    SAME_CODE.write_text(json.dumps(others | {family_of(arch).code_fingerprint: source_hash}, indent=2) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", choices=("sm90", "sm100"), default="sm90")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--sample", type=int, metavar="N")
    extent.add_argument("--record", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if options.sample is not None and options.sample < 1:
        parser.error("--sample must be at least 1")
    released = json.loads(RELEASED.read_text())
    entries = [entry for entry in released["variants"] if entry["arch"] == options.arch]
    if options.sample:
        entries = random.Random(options.seed).sample(entries, min(options.sample, len(entries)))
    variants = [variant_of(entry, released["knobs"]) for entry in entries]
    with_host, differing = cpu_digest() == released["cpu"], 0
    with closing(Compiler(options.jobs)) as compiler:
        if compiler.dsl_version != released["dsl"]:
            raise SystemExit(f"the digests are of DSL {released['dsl']}, and this is {compiler.dsl_version}")
        pool = ThreadPoolExecutor(compiler.jobs)
        try:
            found = pool.map(lambda variant, entry: differences(compiler, variant, entry, with_host), variants, entries)
            for variant, parts in zip(variants, found, strict=True):
                if parts:
                    differing += 1
                    knobs = " ".join(f"{name}={value}" for name, value in variant.config.items())
                    print(f"differs in {', '.join(parts)}: {variant.arch}, {variant.spec}: {knobs}", flush=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    compared = "device and host code" if with_host else "device code (the host code was recorded on another CPU)"
    print(f"{len(variants) - differing} of {len(variants)} variants have the release's {compared}.")
    if options.record and not differing:
        record(options.arch, released["source_hashes"][options.arch])
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
