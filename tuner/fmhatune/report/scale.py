"""The unit in which a problem's speeds are shown, and the ceiling that they are held against."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fmhatune.operations import bytes_of, flops_of, is_memory_bound
from fmhatune.records import Result, Study
from fmhatune.report.parts import Kind

TFLOPS, GB_PER_S = "TFLOP/s", "GB/s"
# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first that is part of a card's name counts.
_PEAKS = {"PCIe": 756, "NVL": 835, "H100": 989, "H200": 989, "GB200": 2500, "B200": 2250, "GB300": 2500, "B300": 2250}


class Ceiling(NamedTuple):
    name: str
    rate: float


@dataclass(frozen=True)
class Scale:
    """GB/s for a problem whose pace memory sets, and TFLOP/s for any other. `bandwidth` was measured, in GB/s."""

    kind: Kind
    study: Study
    bandwidth: float | None

    @classmethod
    def of(cls, kind: Kind, best: Result) -> "Scale":
        return cls(kind, best.study, best.read_gb_per_s)

    @cached_property
    def unit(self) -> str:
        return GB_PER_S if is_memory_bound(self.study.problem) else TFLOPS

    @property
    def label(self) -> str:
        """The unit, with a warning if the speeds are not current measurements."""
        return {"measured": "{}", "emulated": "estimated {}", "stale": "{} (stale)"}[self.kind].format(self.unit)

    @property
    def counting(self) -> str | None:
        """What the speed counts, unless that is the two GEMMs of a forward pass."""
        if self.unit == GB_PER_S:
            return "Memory sets the pace, so a speed counts the bytes that any kernel must read and write."
        if self.study.problem.backward:
            return (
                "A backward pass counts five GEMMs, which is 2.5 times the forward's work, however many a kernel runs."
            )
        return None

    @property
    def ceiling(self) -> Ceiling | None:
        if self.unit == GB_PER_S:
            return Ceiling("measured bandwidth", self.bandwidth) if self.bandwidth else None
        card = self.study.gpu or ""
        peaks = (peak for name, peak in _PEAKS.items() if name in card and "MIG" not in card)
        return next((Ceiling("data-sheet peak", peak) for peak in peaks), None)

    @cached_property
    def _tflop_us(self) -> float:
        return flops_of(self.study.problem) / 1e6

    @cached_property
    def _rate_at_one_us(self) -> float:
        return bytes_of(self.study.problem) / 1e3 if self.unit == GB_PER_S else self._tflop_us

    def rate(self, time_us: float) -> float:
        return round(self._rate_at_one_us / time_us, 1)

    def time_us(self, result: Result) -> float | None:
        """The result's time: measured on a card, and otherwise modelled."""
        if result.study.gpu or result.status != "ok":
            return result.time_us
        return self._tflop_us / result.estimated_tflops if result.estimated_tflops else None

    def speed(self, result: Result) -> float | None:
        time_us = self.time_us(result)
        return self.rate(time_us) if time_us else None

    def interval(self, result: Result) -> str | None:
        """The speed's 95% interval. Only a final race has enough rounds for one."""
        final = result.standing
        return f"{self.rate(final.high_us):.1f} to {self.rate(final.low_us):.1f}" if final else None
