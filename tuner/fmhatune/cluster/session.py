"""The coordinator's connection to a Ray cluster that is already running."""

import logging
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import ray

from fmhatune.cluster.node import Unable, guarded
from fmhatune.errors import UsageError

_CONNECT_SECONDS, _POLL_SECONDS, _RETRIES = 5, 0.5, 5


def _require_listener(address: str) -> None:
    """Raises unless something listens at the address.

    Ray would try for minutes, or for "local" start a cluster of its own.
    """
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it takes HOST:PORT, or auto")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"no Ray cluster at {address!r}: {getattr(error, 'strerror', None) or error}") from None


class Session:
    def __init__(self, address: str) -> None:
        self.closed, self._ours = False, not ray.is_initialized()
        self._unable: dict[str, dict[str, str]] = {}
        if self._ours:
            if address != "auto":
                _require_listener(address)
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise UsageError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES)(guarded)

    def nodes_with(self, resource: str) -> dict[str, int]:
        alive = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource, 0) >= 1)
        return {node["NodeID"]: int(node["Resources"][resource]) for node in alive}

    def get(self, reference: Any) -> Any:
        while not self.closed:
            if ray.wait([reference], timeout=_POLL_SECONDS)[0]:
                return ray.get(reference)
        raise UsageError("the run was stopped")

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a task on any node that is able. Ray runs it again if the node dies."""
        unable = self._unable.setdefault(work.__name__, {})
        while self.nodes_with("CPU").keys() - unable.keys():
            avoid = {"ray.io/node-id": f"!in({','.join(unable)})"} if unable else None
            try:
                value, error, node = self.get(self._task.options(label_selector=avoid).remote(work, *arguments))
            except ray.exceptions.RayError as error:
                raise UsageError(f"the Ray cluster failed: {str(error).strip().splitlines()[-1]}") from None
            if error is None:
                return value
            if not isinstance(error, Unable):
                raise error
            unable[node] = str(error)
        raise UsageError(
            f"no node of the Ray cluster can do the CPU's work: {min(unable.values(), default='none has a CPU')}"
        )

    def close(self) -> None:
        self.closed = True
        if self._ours:
            ray.shutdown()
