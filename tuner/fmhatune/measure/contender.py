"""Who is in a race, and for how long it runs."""

from dataclasses import dataclass, replace
from pathlib import Path

OURS = "fmhatune"


@dataclass(frozen=True)
class Contender:
    """A kernel in a race. `maker` is OURS or a peer's name. Torch's back ends have no `folder`."""

    maker: str
    folder: Path | None = None


@dataclass(frozen=True)
class Pace:
    """How long a race runs.

    A sustained one heats the card and then runs for `seconds`. Each has at least `rounds` rounds.

    A `thrifty` one heats only to make up for a pause, and ends as soon as its first contender has clearly lost.
    """

    rested: bool
    rounds: int
    heat_seconds: float = 0.0
    seconds: float = 0.0
    thrifty: bool = False


TRIAL = {"sustained": Pace(False, 7, 0.5, 0.11, thrifty=True), "rested": Pace(True, 7, thrifty=True)}
REMATCH = {timing: replace(pace, rounds=25) for timing, pace in TRIAL.items()}
DUEL = {"sustained": Pace(False, 25, 0.3, 0.5), "rested": Pace(True, 25)}
FINAL = {"sustained": Pace(False, 15, 1.0, 2.0), "rested": Pace(True, 11)}
