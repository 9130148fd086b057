"""Starts and ends workers. A fork after `import torch` has a CUDA context in 0.3 s; a new Python takes 8 s."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal

from fmhatune.errors import UsageError

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class WorkerLost(Exception):
    """The worker raised, died or ran out of time. It is gone, because its CUDA context may be poisoned."""

    def __init__(self, status: Literal["crashed", "timeout"], detail: str) -> None:
        super().__init__(" ".join(_COLOURS.sub("", detail).split())[:400])
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerLost, (self.status, str(self))


class ForkServer:
    """Forks workers from a process that has imported `preload`. Safe to share between threads."""

    def __init__(self, preload: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        search_path = os.pathsep.join(filter(None, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fmhatune.workers.processes", str(theirs.fileno()), *preload],
                env={**os.environ, "PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _ask(self, message: str, descriptors: Sequence[int] = ()) -> int:
        try:
            with self._lock:
                socket.send_fds(self._control, [message.encode()], descriptors)
                return int(self._control.recv(32))
        except (OSError, ValueError):
            raise UsageError("the process that starts workers has ended: is the machine out of memory?") from None

    def fork(self, channel: int, log: int) -> int:
        return self._ask("fork", [channel, log])

    def end(self, pid: int) -> int:
        """Kills a worker with all that it started, and returns its exit code."""
        return self._ask(str(pid))

    def run(self, target: str, *arguments: Any, timeout: float) -> Any:
        """Calls `module:function` in a worker of its own."""
        with contextlib.closing(Worker(self)) as worker:
            return worker.call(target, *arguments, timeout=timeout)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._control.close()


class Worker:
    def __init__(self, fork_server: ForkServer) -> None:
        self._fork_server = fork_server
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._connection = Connection(ours.detach())
            self.pid = fork_server.fork(theirs.fileno(), self._log.fileno())

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def call(self, target: str, *arguments: Any, timeout: float, keep: bool = False) -> Any:
        """Calls a function in the worker.

        With `keep` the value stays there, where later calls reach it as `.method`.
        """
        try:
            self._connection.send((target, arguments, keep))
            if not self._connection.poll(timeout):
                self.close()
                raise WorkerLost("timeout", f"no answer in {timeout:.0f} s")
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            last_words = self._last_line()
            raise WorkerLost("crashed", f"the worker {_ending(self.close())} {last_words}") from None
        if kind == "usage":
            raise UsageError(value)
        if kind == "error":
            self.close()
            raise WorkerLost("crashed", value)
        return value

    def _last_line(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 400, 0))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> int:
        if not self.alive:
            return 0
        try:
            return self._fork_server.end(self.pid)
        except UsageError:  # Workers die with their fork server.
            return -signal.SIGKILL
        finally:
            self._connection.close()
            self._log.close()


def _ending(code: int) -> str:
    return f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
