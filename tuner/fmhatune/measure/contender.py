"""Who is in a race, and for how long it runs."""

from dataclasses import dataclass
from pathlib import Path

OURS = "fmhatune"


@dataclass(frozen=True)
class Contender:
    """`maker` is OURS or a peer's name. Torch's back ends have no `folder`."""

    maker: str
    folder: Path | None = None


@dataclass(frozen=True)
class Pace:
    """A sustained race heats the card, then runs for `seconds`. Any race has at least `rounds` rounds."""

    rested: bool
    rounds: int
    heat_seconds: float = 0.0
    seconds: float = 0.0


TRIAL = {"sustained": Pace(False, 7, heat_seconds=0.15, seconds=0.35), "rested": Pace(True, 7)}
FINAL = {"sustained": Pace(False, 15, heat_seconds=1.0, seconds=2.0), "rested": Pace(True, 11)}
