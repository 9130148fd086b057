"""Where the public calls run: on the GPU that holds their tensors, or inside `emulating` in the emulator."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from fmhatune.catalog.families import ARCHS
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.launch.call import Fault
from fmhatune.launch.on_gpu import load_function
from fmhatune.runtime.sources import Exported, Source
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import Signature


class LoadedKernel(NamedTuple):
    entry_point: Callable[..., None]
    signature: Signature
    sm_count: int


_COUNTERS: dict[object, Counter[Problem]] = {}  # of the `counting` blocks that are open


def _counted(entry_point: Callable[..., None], problem: Problem) -> Callable[..., None]:
    def counted(*arguments: Any) -> None:
        for counts in list(_COUNTERS.values()):
            counts[problem] += 1
        entry_point(*arguments)

    return counted


class Backend:
    """Runs calls on GPUs. It also keeps the calls that were planned for it, in `planned` and in `flexible`."""

    device_type = "cuda"

    def __init__(self) -> None:
        _BACKENDS.add(self)
        self.by_layout: dict[tuple[Any, ...], Any] = {}
        self.latest: dict[tuple[Any, ...], Any] = {}
        self.flexible: dict[tuple[Any, ...], Any] = {}

    def check(self, table: Exported) -> None:
        """Refuses a table that was made for another architecture, as early as that can be known."""
        if torch.cuda.is_available():
            arch, name, _ = _card(torch.device("cuda"))
            table.check(arch, name)

    def load(self, source: Source, device: torch.device, problem: Problem) -> LoadedKernel:
        kernel = self._kernel(source, device, problem)
        return kernel._replace(entry_point=_counted(kernel.entry_point, problem)) if _COUNTERS else kernel

    def _kernel(self, source: Source, device: torch.device, problem: Problem) -> LoadedKernel:
        arch, name, sm_count = _card(device)
        library, signature = source.library(arch, name, problem, sm_count)
        return LoadedKernel(load_function(library), signature, sm_count)


def _card(device: torch.device) -> tuple[str, str, int]:
    """A GPU's architecture, name and number of SMs."""
    if device.type != "cuda":
        advice = "to run the kernels on a CPU, call it inside fmhatune.emulating()"
        raise UsageError(f"fmhatune takes CUDA tensors, and these are on {device}: {advice}")
    found = torch.cuda.get_device_properties(device)
    if (arch := f"sm{found.major}{found.minor}") not in ARCHS:
        raise UsageError(f"the {found.name} has arch {arch}, and there are kernels for {', '.join(ARCHS)}")
    return arch, found.name, found.multi_processor_count


class _Emulation(Backend):
    device_type = "cpu"

    def __init__(self, arch: str, seed: int) -> None:
        super().__init__()
        self._arch, self._seed = arch, seed

    def check(self, table: Exported) -> None:
        table.check(self._arch, None)

    def _kernel(self, source: Source, device: torch.device, problem: Problem) -> LoadedKernel:
        from fmhatune.launch.on_emulator import EmulatedKernel

        if device.type != "cpu":
            raise UsageError(f"the emulator takes CPU tensors, and these are on {device}")
        folder = source.folder(self._arch, problem)

        def entry_point(*arguments: Any) -> None:
            try:
                EmulatedKernel(folder, self._seed).entry_point(*arguments)
            except Fault as fault:
                raise RuntimeError(f"the emulator found a fault: {fault}") from None

        return LoadedKernel(entry_point, EmulatedKernel(folder).signature, EmulatedKernel.sm_count)


_BACKENDS: WeakSet[Backend] = WeakSet()
_ON_GPUS = Backend()
_CURRENT = ContextVar("fmhatune_backend", default=_ON_GPUS)
current_backend = _CURRENT.get


def _forget_plans() -> None:
    for backend in list(_BACKENDS):
        for plans in (backend.by_layout, backend.latest, backend.flexible):
            plans.clear()


@contextmanager
def counting() -> Iterator[Counter[Problem]]:
    """Counts every launch by its problem. Plans are made anew, so that at other times a call pays nothing for it."""
    key, counts = object(), Counter[Problem]()
    _COUNTERS[key] = counts
    _forget_plans()
    try:
        yield counts
    finally:
        del _COUNTERS[key]
        _forget_plans()


@contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    token = _CURRENT.set(backend)
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def emulating(arch: str = "sm100", seed: int = 0) -> Iterator[None]:
    """Inside this block, fmhatune's calls take CPU tensors and run the real kernels for `arch` in the emulator.

    A deadlock, a race or a bad access raises RuntimeError. `seed` decides the order of warps and copies. Like
    `torch.no_grad`, it holds for the thread that enters it, and may also decorate a function.
    """
    with running_on(_Emulation(machine.resolve_arch(arch), seed)):
        yield
