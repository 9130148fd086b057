"""An actor for each GPU of the cluster, those that join during a run included."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

import ray

from fmhatune.catalog.families import ARCHS
from fmhatune.cluster import node
from fmhatune.cluster.session import Session
from fmhatune.devices.device import Device, DeviceLost
from fmhatune.devices.pool import Pool, by_model
from fmhatune.errors import UsageError
from fmhatune.host.machine import Card
from fmhatune.measure.contender import Contender
from fmhatune_kernels.problem import Problem

_LOOK_SECONDS, _START_SECONDS = 1.0, 120.0


class RemoteGpu(Device):
    def __init__(self, session: Session, actor: Any, card: Card) -> None:
        self._session, self._actor, self.card, self.lost = session, actor, card, False
        self._sent: set[Path] = set()

    def ask(self, request: str, problem: Problem, *arguments: Any) -> Any:
        values = (each for argument in arguments for each in (argument if isinstance(argument, list) else [argument]))
        folders = {each.folder for each in values if isinstance(each, Contender) and each.folder} - self._sent
        carried = {folder: node.pack(folder, ".so", ".json") for folder in folders}
        try:
            value, error, _ = self._session.get(
                self._actor.guarded.remote("ask", carried, request, problem, *arguments)
            )
        except ray.exceptions.RayActorError:
            self.lost = True
            ray.kill(self._actor)
            raise DeviceLost from None
        self._sent |= folders
        if error:
            raise error
        return value


class Recruiter:
    """Starts an actor on each GPU of the cluster.

    `pools` has the models of card that are there at the start, and later cards join the pool of their model, if it has
    one.
    """

    opener = "fmhatune.cluster.node:open_gpu"

    def __init__(self, session: Session, arch: str, patience_seconds: float | None) -> None:
        self._session, self._patience = session, patience_seconds
        self._starting: dict[Any, tuple[Any, str]] = {}  # by the reference to its card: an actor, and its node
        self._started: list[tuple[RemoteGpu, str]] = []
        self._actors: list[Any] = []
        self._stopped, self._watcher = threading.Event(), threading.Thread(target=self._watch, daemon=True)
        try:
            self.pools = self._first_pools(arch)
        except BaseException:
            self.close()
            raise
        self._watcher.start()

    def _first_pools(self, arch: str) -> list[Pool]:
        deadline, found = time.monotonic() + _START_SECONDS, list[RemoteGpu]()
        self._start_missing()
        while self._starting and time.monotonic() < deadline:
            found += self._arrivals()
        if self._starting and not found:
            raise UsageError("no GPU of the Ray cluster is free: is another job using them?")
        return by_model([gpu for gpu in found if gpu.card.arch in (ARCHS if arch == "auto" else [arch])])

    def _start_missing(self) -> None:
        taken = [place for _, place in self._starting.values()] + [
            place for gpu, place in self._started if not gpu.lost
        ]
        for place, count in self._session.nodes_with("GPU").items():
            options = {"num_cpus": 0, "num_gpus": 1, "label_selector": {"ray.io/node-id": place}}
            for _ in range(count - taken.count(place)):
                self._actors.append(
                    actor := ray.remote(node.Supervisor).options(**options).remote(self.opener, self._patience)
                )
                self._starting[actor.guarded.remote("start")] = actor, place

    def _arrivals(self) -> list[RemoteGpu]:
        found = []
        for reference in ray.wait(list(self._starting), timeout=_LOOK_SECONDS)[0]:
            actor, place = self._starting.pop(reference)
            try:
                card, error, _ = ray.get(reference)
            except ray.exceptions.RayError as failure:
                if place in self._session.nodes_with("GPU"):
                    raise UsageError(
                        f"a GPU node cannot run fmhatune: {str(failure).strip().splitlines()[-1]}"
                    ) from None
                continue
            if error:
                raise error
            found.append(RemoteGpu(self._session, actor, card))
            self._started.append((found[-1], place))
        return found

    def _watch(self) -> None:
        while not self._stopped.wait(0 if self._starting else _LOOK_SECONDS):
            with contextlib.suppress(Exception):  # A node that joins in a bad state must not end the run.
                self._start_missing()
                for gpu in self._arrivals() if self._starting else ():
                    for pool in self.pools:
                        if pool.card.model == gpu.card.model:
                            pool.add(gpu)

    def close(self) -> None:
        self._stopped.set()
        if self._watcher.is_alive():
            self._watcher.join()
        for actor in self._actors:
            ray.kill(actor)
