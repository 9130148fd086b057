"""What the search asks of whatever times kernels: a GPU here, one on another host, several, or a recording."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.host.machine import Card
from fmhatune.measure.contender import Contender, Pace
from fmhatune.operations import bytes_of
from fmhatune.records import Timing, Verdict
from fmhatune.workers.fork_server import WorkerLost
from fmhatune_kernels.problem import Problem

# The gate keeps copies of the inputs and a float32 reference, and works on chunks of scores.
_COPIES, _INPUT_COPIES, _SCRATCH_BYTES = 6, 3, 2 * 2**30


class DeviceLost(Exception):
    """A device's host has gone. That says nothing of the kernel, so the work is tried again elsewhere."""


class CardFailed(DeviceLost, UsageError):
    """No worker can start on a card. A pool goes on with its other cards, and a run that has no other ends."""

    during_a_call = False  # whether the card was ready, and failed under the request


class Device:
    """Something that checks and times kernels.

    One that passes requests on overrides `ask`, and one that does the work overrides the requests themselves.
    """

    card: Card
    size = 1  # how many cards

    @property
    def width(self) -> int:
        """How many trials of one problem it can take at once."""
        return 1

    def expect(self, problems: Sequence[Problem]) -> None:
        """Tells the device which problems are not yet finished."""

    def ask(self, request: str, problem: Problem, *arguments: Any) -> Any:
        raise NotImplementedError(request)

    def require_room(self, problem: Problem) -> None:
        whole = replace(problem, window=None)  # The keys outside a window are there too.
        needed = max(_COPIES * bytes_of(problem), _INPUT_COPIES * bytes_of(whole)) + _SCRATCH_BYTES
        if needed > self.card.memory_bytes:
            room = f"checking it takes {needed / 2**30:.0f} GiB of {self.card.memory_bytes / 2**30:.0f}"
            raise UsageError(f"the shape is too large for the {self.card.name}: {room}")

    def versions(self, problem: Problem) -> dict[str, str]:
        return dict(self.ask("versions", problem))

    def refusal(self, problem: Problem, contender: Contender) -> str | None:
        """Why a peer will not take the problem, if it will not."""
        reason: str | None = self.ask("refusal", problem, contender)
        return reason

    def check(self, problem: Problem, contender: Contender) -> Verdict:
        return self._verdict("check", problem, contender)

    def check_at_allocation_start(self, problem: Problem, contender: Contender) -> Verdict:
        """The gate's verdict on the problem alone, with each output at the very start of a fresh allocation."""
        return self._verdict("check_at_allocation_start", problem, contender)

    def _verdict(self, request: str, problem: Problem, contender: Contender) -> Verdict:
        try:
            verdict: Verdict = self.ask(request, problem, contender)
        except WorkerLost as lost:
            return Verdict(lost.status, None, str(lost))
        return verdict

    def race(self, problem: Problem, contenders: Sequence[Contender], pace: Pace) -> list[Timing]:
        """Times the contenders against each other on one card. Raises `WorkerLost` if a kernel faults or hangs."""
        return list(self.ask("race", problem, list(contenders), pace))

    def joules(self, problem: Problem, contender: Contender) -> float | None:
        """The energy of one call under steady load, or None if the card does not tell."""
        energy: float | None = self.ask("joules", problem, contender)
        return energy

    def matrix_tflops(self, problem: Problem, timing: str) -> float:
        """The rate of a large matrix product: what the card can do with no softmax in the way."""
        return float(self.ask("matrix_tflops", problem, timing))

    def read_gb_per_s(self, problem: Problem, timing: str) -> float | None:
        """The rate at which the card reads a large tensor, or None if that could not be measured."""
        rate: float | None = self.ask("read_gb_per_s", problem, timing)
        return rate

    def close(self) -> None:
        """Ends its workers, if it has any."""
