"""Makes the emulator the device of another project's CuTe DSL code, which then runs unmodified on CPU tensors."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from fmhatune import emulator
from fmhatune.build import cache
from fmhatune.emulator.launch import aligned_bytes

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # A subject's outputs, each with its right answer.
SM_COUNT = 4  # Few, so that persistent CTAs take several tiles of a small problem.


class Device:
    """Runs launches with one seed, and gathers their findings."""

    def __init__(self, seed: int = 0, strict: bool = False) -> None:
        self.seed, self.strict = seed, strict
        self.findings: list[emulator.Finding] = []
        self.launches = 0
        self._last: emulator.Outcome | None = None

    def run(self, launch: emulator.Launch) -> None:
        self.launches += 1
        self._last = emulator.run(launch, self.seed, strict=self.strict, after=self._last)
        self.findings += self._last.findings


class _NoHardware:
    """Answers the DSL's questions about a GPU that is not there."""

    def __init__(self, device_id: int = 0) -> None:
        pass

    def get_device_multiprocessor_count(self) -> int:
        return SM_COUNT

    def get_max_active_clusters(self, cluster_size: int) -> int:
        return SM_COUNT // cluster_size


def _count_tensors(arguments: Sequence[Any]) -> int:
    return sum(
        _count_tensors(each) if isinstance(each, tuple | list) else isinstance(each, torch.Tensor | emulator.Pointer)
        for each in arguments
    )


def _aligned(value: Any) -> Any:
    """A dense tensor at an address that a GPU's allocator could have given. torch aligns CPU tensors to 64 bytes."""
    if not isinstance(value, torch.Tensor) or not value.is_contiguous() or value.data_ptr() % 128 == 0:
        return value
    return aligned_bytes(value.nbytes, 128).view(value.dtype).view(value.shape).copy_(value)


class EmulatedDsl:
    """Takes over `cute.compile` in this process, so that what it compiles is called on `device`.

    Builds are cached under `identity` and their order, so the same identity must ask for the same kernels.
    """

    def __init__(self, arch: str, *identity: object) -> None:
        self.device = Device()
        self._scratch = tempfile.TemporaryDirectory()
        os.environ.update(CUTE_DSL_ARCH=f"sm_{arch[2:]}a", CUTE_DSL_KEEP="ptx", CUTE_DSL_DUMP_DIR=self._scratch.name)
        import cutlass.cute

        cutlass.utils.HardwareInfo = cutlass.utils.hardware_info.HardwareInfo = _NoHardware
        identity = (*identity, version("nvidia-cutlass-dsl"))
        self._folders: Iterator[Path] = (cache.entry("others", *identity, n) for n in itertools.count())
        self._real_compile, cutlass.cute.compile = cutlass.cute.compile, self._compile

    def _compile(self, *arguments: Any, **options: Any) -> Any:
        def build(scratch: Path) -> None:
            built = self._real_compile(*arguments, **options)
            (scratch / "kernel.ptx").write_text(built.__ptx__)
            built.export_to_c(str(scratch / "kernel.o"), function_name="fwd")

        def call(*values: Any) -> None:
            names = [f"tensor{n}" for n in range(_count_tensors(values))]
            staged = [_aligned(value) for value in values]
            for launch in emulator.capture_all(folder, staged, names):
                self.device.run(launch)
            for value, copy in zip(values, staged, strict=True):
                if copy is not value:
                    value.copy_(copy)

        folder = next(self._folders)
        if not cache.is_whole(folder):
            cache.publish(folder, build)
        return call
