"""Several cards of one model as one device. Each race runs whole on one card, so cards are never compared."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fmhatune.devices.device import CardFailed, Device, DeviceLost
from fmhatune.errors import UsageError
from fmhatune.workers.fork_server import WorkerLost
from fmhatune.workers.threads import in_background
from fmhatune_kernels.problem import Problem

_MOST_TRIES = 3
_MOST_FAILED_CARDS = 2  # under one request. After that the kernel is the likelier cause.


class Pool(Device):
    """Cards of one model, as one device.

    A card keeps to one problem while it can, since making its inputs and reference takes longer than a trial.
    One that fails is left out, and `failures` says why.
    """

    patience_seconds = 600.0  # for a card to join, when all are lost

    def __init__(self, members: Sequence[Device]) -> None:
        self.card = members[0].card
        self._holds: dict[Device, Problem | None] = dict.fromkeys(members)
        self.failures: dict[Device, str] = {}
        self._busy: set[Device] = set()
        self._unfinished: set[Problem] = set()
        self._closed, self._change = False, threading.Condition()

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self._holds)

    @property
    def width(self) -> int:
        return max(math.ceil(self.size / (len(self._unfinished) or 1)), 1)

    def expect(self, problems: Sequence[Problem]) -> None:
        with self._change:
            self._unfinished = set(problems)
            self._change.notify_all()

    def add(self, member: Device) -> None:
        with self._change:
            self._holds[member] = None
            self._change.notify_all()

    def _choose(self, problem: Problem) -> Device | None:
        """An idle card for the problem: one that holds it, or else one that holds none.

        A problem with no card takes any, but spares another problem's only card.
        """
        idle, counts = [member for member in self._holds if member not in self._busy], Counter(self._holds.values())
        ready = [member for member in idle if self._holds[member] == problem]
        free = [member for member in idle if self._holds[member] not in self._unfinished]
        spare = [member for member in idle if counts[self._holds[member]] > 1]
        return next(iter(ready or free or (() if counts[problem] else spare or idle)), None)

    def _borrow(self, problem: Problem) -> Device:
        with self._change:
            while not self._closed:
                if member := self._choose(problem):
                    self._busy.add(member)
                    self._holds[member] = problem
                    return member
                if self.failures and not self._holds:
                    raise UsageError([*self.failures.values()][-1])
                if not self._change.wait(self.patience_seconds) and not self._holds:
                    raise UsageError(f"every {self.card.name} is lost, and none has joined: the same command resumes")
        raise UsageError("the devices have been closed")

    def _release(self, member: Device, loss: Exception | None) -> None:
        """Takes back a busy card, or after a `loss` leaves it out."""
        with self._change:
            self._busy.remove(member)
            if loss:
                del self._holds[member]
            if isinstance(loss, UsageError) and not self._closed:
                self.failures[member] = str(loss)
                if self._holds:
                    logging.getLogger(__name__).warning("warning: going on without %s: %s", member.card.uuid, loss)
            self._change.notify_all()

    def warm_up(self, problem: Problem) -> None:
        """Starts every card on the problem. Each takes work once it is ready, and one that cannot start is left out."""

        def start(member: Device) -> None:
            loss = None
            try:
                member.versions(problem)
            except (DeviceLost, UsageError) as error:
                loss = error
            finally:
                self._release(member, loss)

        with self._change:
            for member in self._holds.keys() - self._busy:
                self._busy.add(member)
                self._holds[member] = problem
                in_background(start, member)

    def ask(self, request: str, problem: Problem, *arguments: Any) -> Any:
        failed_cards = 0
        for _ in range(_MOST_TRIES + self.size):
            member, loss = self._borrow(problem), None
            try:
                return getattr(member, request)(problem, *arguments)
            except DeviceLost as error:
                loss = error
            finally:
                self._release(member, loss)
            failed_cards += isinstance(loss, CardFailed) and loss.during_a_call
            if failed_cards == _MOST_FAILED_CARDS and self._holds:
                raise WorkerLost("crashed", f"{failed_cards} cards failed, one after the other, while they ran it")
        raise UsageError(f"one host after another was lost while it worked on {problem}: the same command resumes")

    def close(self) -> None:
        with self._change:
            self._closed, members = True, [*self._holds, *self.failures]
            self._change.notify_all()
        for member in members:
            member.close()


def by_model(devices: Sequence[Device]) -> list[Pool]:
    """Groups devices into pools. Different models, or one model under different drivers, give different results."""
    groups: dict[tuple[str, str], list[Device]] = {}
    for device in devices:
        groups.setdefault(device.card.model, []).append(device)
    return list(map(Pool, groups.values()))
