"""What the timing model says of one call of a kernel, as plain data and in words. It does not import torch."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

CHAIN = "chain"
UNITS = {
    "tensor": "the tensor cores",
    "exp": "the special-function unit",
    "issue": "the issue slots",
    "fma": "the FMA pipe",
    "alu": "the integer pipe",
    "uniform": "the uniform pipe",
    "smem": "shared memory",
    "tmem": "tensor-memory loads and stores",
    "tma": "the SM's link to L2",
    "l2": "L2",
    "dram": "DRAM",
}
_PUBLISHED = "checked against published B200 microbenchmarks and FA4's published times, but never on a Blackwell card"
# What each architecture's model has been held to. See docs/model-accuracy.md.
CHECKED = {
    "sm90": "checked against cycles measured on an H200",
    "sm100": _PUBLISHED,
    "sm103": "the B200's with faster exponentials, and no timing of a whole kernel on a B300 has checked it",
}
_LINKS = {
    "run": "the instructions of {warps}",
    "tensor": "the tensor cores, on MMAs of {warps}",
    "copy": "a copy that {warps} started",
    "signal": "a barrier's signal from {warps}",
}
_FULL = 0.8  # A unit that is this busy sets the pace, whatever else waits.


@dataclass(frozen=True)
class Part:
    """One link of a step's critical chain. `what` is "run", "tensor", "copy" or "signal"."""

    warps: str
    what: str
    line: int
    cycles: float

    def __str__(self) -> str:
        return _LINKS[self.what].format(warps=self.warps) + f" (PTX line {self.line})" * bool(self.line)


class Span(NamedTuple):
    """What a warp or a unit does from one cycle to another, in the words of `tune explain --trace`."""

    track: str
    what: str
    start: int
    end: int


@dataclass(frozen=True)
class Explanation:
    """The time is of the whole call. The rest is of its longest launch, on the SM that ends last."""

    modelled_us: float
    cycles: int
    cycles_per_step: float
    busy: dict[str, float]
    chain: list[Part]
    card: str
    mhz: float
    checked: str
    timeline: list[Span] = field(default_factory=list)  # of a few steps

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Explanation":
        """The inverse of `asdict`."""
        chain, timeline = [Part(**part) for part in fields["chain"]], [Span(*span) for span in fields["timeline"]]
        return replace(cls(**fields), chain=chain, timeline=timeline)

    @property
    def busiest(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    @property
    def limit(self) -> str:
        """The unit that sets the pace, or CHAIN if none is full and they wait for each other."""
        return self.busiest if self.busy[self.busiest] >= _FULL else CHAIN

    @property
    def verdict(self) -> str:
        """The limit, in words."""
        busiest = f"{UNITS[self.busiest]}, {self.busy[self.busiest]:.0%} busy"
        if self.limit != CHAIN:
            return f"the pace is set by {busiest}"
        longest = max(self.chain, key=lambda part: part.cycles)
        chain = (
            f"whose longest link is {longest} ({longest.cycles:,.0f} of a step's {self.cycles_per_step:,.0f} cycles)"
        )
        return f"no unit is full (the busiest: {busiest}), so the pace is set by a chain of waits, {chain}"

    @property
    def label(self) -> str:
        return f"Modelled for the {self.card} at {self.mhz:,.0f} MHz, not measured. The model is {self.checked}."

    def to_json(self) -> dict[str, Any]:
        figures = {name: value for name, value in asdict(self).items() if name not in ("checked", "timeline")}
        return {**figures, "limit": self.limit, "evidence": "modelled", "note": self.label}


def contrast(slower: Explanation, faster: Explanation) -> str:
    """Why one kernel loses to another on the same problem: which unit it gives most more work, and what limits it."""
    own, other = ({unit: share * each.cycles for unit, share in each.busy.items()} for each in (slower, faster))
    unit = max(own, key=lambda unit: own[unit] - other[unit])
    if own[unit] - other[unit] < (slower.cycles - faster.cycles) / 4:
        return f"it gives no unit much more work, but waits longer, and {slower.verdict}"
    more = f"{own[unit] / max(other[unit], 1):.2f} times the work"
    shares = f"{slower.busy[unit]:.0%} busy, against {faster.busy[unit]:.0%}"
    return f"it gives {UNITS[unit]} {more} ({shares}), and {slower.verdict}"
