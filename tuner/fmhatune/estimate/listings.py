"""Writes a kernel's PTX, cubin and SASS, for a reader who wants to see what the compiler made of its source."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from fmhatune.build.artifact import Artifact
from fmhatune.build.compiler import Compiler
from fmhatune.catalog.families import family_of
from fmhatune.emulator.clock.cubin import disassemble, embedded_cubins
from fmhatune.errors import UsageError
from fmhatune.workers.fork_server import ForkServer, WorkerLost

_BUILD_SECONDS = 600


def write_listings(built: Path, into: Path, name: str) -> None:
    """Writes NAME.ptx, NAME.cubin and NAME.sass from a built kernel's folder, with source lines if it has them."""
    cubin = embedded_cubins((built / "kernel.o").read_bytes())[0]
    into.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(built / "kernel.ptx", into / f"{name}.ptx")
    (into / f"{name}.cubin").write_bytes(cubin)
    (into / f"{name}.sass").write_text(disassemble(cubin, "--print-line-info"))


def write_with_source_lines(artifact: Artifact, family_file: Path | None, into: Path) -> None:
    """Compiles the variant once more, since the kernels in the cache carry no source lines."""
    variant, file = artifact.variant, family_file and family_file.absolute()
    family = family_of(variant.arch, variant.generator, file)
    settings = {"CUTE_DSL_ARCH": family.target, "CUTE_DSL_KEEP": "ptx,cubin", "CUTE_DSL_LINEINFO": "1"}
    server = ForkServer([], {**settings, "CUDA_VISIBLE_DEVICES": ""})
    with closing(server), tempfile.TemporaryDirectory() as scratch:
        try:
            server.run(Compiler.entry_point, Path(scratch), variant, family.build_hash, file, timeout=_BUILD_SECONDS)
        except WorkerLost as lost:
            raise UsageError(f"the kernel does not build with source lines: {lost}") from None
        write_listings(Path(scratch), into, "kernel")
