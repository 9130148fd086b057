"""Asks NVML for this machine's GPUs one by one, so that a card that has failed does not hide the others."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fmhatune.catalog.families import ARCHS

_CORES_PER_SM = 128  # on every architecture for which there are kernels
_OLDEST_CUDA = 13_000
_NVIDIA_DISPLAY_DEVICE = "pci:v000010DE", "bc03"  # the vendor and the class in a PCI device's modalias


@dataclass(frozen=True)
class Card:
    """A GPU, or a MIG slice of one. `sm_count` is None if NVML does not tell."""

    name: str
    arch: str
    driver: str
    uuid: str
    memory_bytes: int
    sm_count: int | None = None

    @property
    def model(self) -> tuple[str, str]:
        return self.name, self.driver


@dataclass
class Board:
    """One GPU as nvidia-smi numbers it. Its `cards` are itself or its MIG slices, and `faults` say what is unusable."""

    uuid: str = ""
    cards: list[Card] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def _sm_count(nvml: Any, handle: Any, is_slice: bool) -> int | None:
    try:
        if is_slice:
            return int(nvml.nvmlDeviceGetAttributes(handle).multiprocessorCount) or None
        return int(nvml.nvmlDeviceGetNumGpuCores(handle)) // _CORES_PER_SM or None
    except nvml.NVMLError:
        return None


def _in_mig_mode(nvml: Any, handle: Any) -> bool:
    with suppress(nvml.NVMLError):  # A GPU that has no MIG says that the question is not supported.
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _slices(nvml: Any, handle: Any, whole: Card) -> list[Card]:
    """The MIG slices that this process may use. NVML refuses the places that are empty or are someone else's."""
    slices = []
    for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(nvml.NVMLError):
            part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            name, uuid = nvml.nvmlDeviceGetName(part), nvml.nvmlDeviceGetUUID(part)
            memory_bytes, sm_count = nvml.nvmlDeviceGetMemoryInfo(part).total, _sm_count(nvml, part, is_slice=True)
            slices.append(replace(whole, name=name, uuid=uuid, memory_bytes=memory_bytes, sm_count=sm_count))
    return slices


def _cuda_version(nvml: Any) -> int | None:
    with suppress(nvml.NVMLError):
        return int(nvml.nvmlSystemGetCudaDriverVersion_v2())
    return None


def _board(nvml: Any, index: int) -> Board:
    board, title = Board(), f"GPU {index}"
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        board.uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
        title += f" ({name})"
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
        whole = Card(name, f"sm{major}{minor}", nvml.nvmlSystemGetDriverVersion(), board.uuid, 0)
        if _in_mig_mode(nvml, handle):  # In a container, only a slice may be asked for its memory.
            board.cards = _slices(nvml, handle, whole)
        else:
            memory_bytes = nvml.nvmlDeviceGetMemoryInfo(handle).total
            board.cards = [replace(whole, memory_bytes=memory_bytes, sm_count=_sm_count(nvml, handle, is_slice=False))]
    except nvml.NVMLError as error:
        board.faults.append(f"{title} cannot be used: {error}")
        return board
    if not board.cards:
        board.faults.append(f"{title} cannot be used: it is in MIG mode, with no slice that this process may use")
    elif whole.arch not in ARCHS:
        board.faults.append(f"{title} cannot be used: it has arch {whole.arch}, and kernels need {', '.join(ARCHS)}")
    elif (_cuda_version(nvml) or _OLDEST_CUDA) < _OLDEST_CUDA:
        board.faults.append(f"{title} cannot be used: driver {whole.driver} is too old for CUDA 13")
    return board


def _gpu_on_the_bus() -> bool:
    aliases = (path.read_text() for path in Path("/sys/bus/pci/devices").glob("*/modalias"))
    return any(all(part in alias for part in _NVIDIA_DISPLAY_DEVICE) for alias in aliases)


def _hides_a_gpu(nvml: Any, error: Any) -> bool:
    """Whether there is a GPU behind NVML's failure to start. A container sees its host's bus, but not its devices."""
    if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return any(Path("/dev").glob("nvidia[0-9]*"))
    return error.value != nvml.NVML_ERROR_DRIVER_NOT_LOADED or _gpu_on_the_bus()


def boards() -> list[Board]:
    """Every GPU of this machine. If NVML itself fails, one board with no card stands for them all."""
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [Board(faults=[f"no GPU can be used: {error}"])] if _hides_a_gpu(pynvml, error) else []
    return [_board(pynvml, index) for index in range(count)]
