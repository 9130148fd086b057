"""Compiles one variant. This runs in a worker, because the compiler can abort the process with no message."""

import os
import tempfile
from pathlib import Path

from cutlass import cute

from fmhatune.build.artifact import Artifact, write_meta
from fmhatune.build.cubin import registers_and_spills
from fmhatune.build.link import link
from fmhatune.catalog.families import family_of
from fmhatune.errors import UsageError
from fmhatune.records import Resources, Variant
from fmhatune_kernels.device.signature import fakes_for


def compile_into(folder: Path, variant: Variant, build_hash: str, file: Path | None) -> None:
    family = family_of(variant.arch, variant.generator, file)
    if family.build_hash != build_hash:  # It would be cached as what it is not.
        raise UsageError("the kernel's source was edited during the run: start it again")
    plan = family.plan(variant.spec, variant.config)
    signature = family.signature(variant.spec, plan)
    with tempfile.TemporaryDirectory(dir=folder) as dumps:
        os.chdir(dumps)
        options = "--enable-tvm-ffi --dump-dir ."
        compiled = cute.compile(family.generate(plan), *fakes_for(signature), options=options)
        (folder / "kernel.ptx").write_text(compiled.__ptx__)
        resources = Resources(plan.smem_bytes, plan.tmem_columns, *registers_and_spills(compiled.__cubin__))
        compiled.export_to_c(str(folder / "kernel.o"), function_name="fwd")
        os.chdir(folder)
    link(folder / "kernel.o", folder / "kernel.so")
    write_meta(Artifact(folder, variant, resources, signature=signature), folder)
