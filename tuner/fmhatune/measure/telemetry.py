"""The card's clock, power and reasons for throttling, while a race runs."""

import contextlib
import time
from functools import cached_property

import pynvml

from fmhatune.records import Timing

_INTERVAL_SECONDS = 0.05
# NVML's bits, but for the one that says that the card is idle.
_REASONS = {
    0x02: "application_clocks",
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class Telemetry:
    """Reads a card's sensors. A MIG slice has the clock and power of its whole GPU, and no energy of its own."""

    def __init__(self, uuid: str) -> None:
        pynvml.nvmlInit()
        self._handle = self._sensors = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._is_slice = uuid.startswith("MIG-")
        if self._is_slice:
            self._sensors = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._handle)
        self._clocks: list[int] = []
        self._power: list[float] = []
        self._reasons = 0
        self._due = 0.0

    def joules(self) -> float:
        """The card's energy since the driver was loaded. It stays 0 on a card that does not tell."""
        if self._is_slice:
            return 0.0
        try:
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1000)
        except pynvml.NVMLError:
            return 0.0

    @cached_property
    def _others(self) -> int:
        """How many other processes have the card open.

        NVML's process ids are the host's, and mean nothing in a container.
        """
        try:
            return max(len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) - 1, 0)
        except pynvml.NVMLError:
            return 0

    def read(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _INTERVAL_SECONDS
        with contextlib.suppress(pynvml.NVMLError):  # Some virtual GPUs do not tell.
            self._clocks.append(pynvml.nvmlDeviceGetClockInfo(self._sensors, pynvml.NVML_CLOCK_SM))
            self._power.append(round(pynvml.nvmlDeviceGetPowerUsage(self._sensors) / 1000, 1))
            self._reasons |= pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._sensors)

    def beside(self, samples_us: list[float]) -> Timing:
        reasons = [name for bit, name in _REASONS.items() if self._reasons & bit]
        return Timing(samples_us, self._clocks, self._power, reasons, self._others)
