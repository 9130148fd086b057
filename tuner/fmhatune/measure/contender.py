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

    With `turn_seconds`, each contender runs alone for so long in each round. Without, its turn is one replay.
    """

    rested: bool
    rounds: int
    heat_seconds: float = 0.0
    seconds: float = 0.0
    thrifty: bool = False
    turn_seconds: float = 0.0

    def least_seconds(self, contenders: int) -> float:
        return self.heat_seconds + max(self.seconds, self.rounds * contenders * self.turn_seconds)


TRIAL = {"sustained": Pace(False, 7, 0.5, 0.11, thrifty=True), "rested": Pace(True, 7, thrifty=True)}
REMATCH = {timing: replace(pace, rounds=25) for timing, pace in TRIAL.items()}
DUEL = {"sustained": Pace(False, 25, 0.3, 0.5), "rested": Pace(True, 25)}
# An H100's clock takes about 0.25 s to follow a change of kernel. Six rounds are the fewest that give a 95% interval.
FINAL = {"sustained": Pace(False, 6, 1.0, turn_seconds=0.5), "rested": Pace(True, 11)}
