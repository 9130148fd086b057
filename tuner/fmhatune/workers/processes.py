"""The fork server's own process: it imports the slow modules once, then forks a worker for each request.

Run as `python -m fmhatune.workers.processes FD MODULE...`. When the coordinator goes, however it goes, the socket
closes and every worker is killed.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import pkgutil
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from fmhatune.errors import UsageError

_PR_SET_PDEATHSIG = 1


def _serve(connection: Connection) -> None:
    """Answers a worker's requests.

    A target is `module:function`, or `.method` of the object that an earlier request asked to keep.
    """
    kept: Any = None
    while True:
        target, arguments, keep = connection.recv()
        try:
            function = getattr(kept, target[1:]) if target.startswith(".") else pkgutil.resolve_name(target)
            value = function(*arguments)
            if keep:
                kept, value = value, None
            connection.send(("value", value))
        except UsageError as error:
            connection.send(("usage", str(error)))
        except Exception as error:
            traceback.print_exc()
            connection.send(("error", f"{type(error).__name__}: {error}"))


def _become_worker(channel: int, log: int) -> NoReturn:
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(log, 1)
        os.dup2(log, 2)
        _serve(Connection(channel))
    finally:
        os._exit(0)


def _end(pid: int) -> int:
    """Kills a worker and gives its exit code.

    It is reaped only here, so its id is never another process's when it is killed.
    """
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(control: socket.socket, modules: list[str]) -> None:
    for module in modules:
        # The worker that needs the module meets the same error, and can report it.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    gc.freeze()  # Or each worker's collector would walk, and so copy, all that was imported.
    workers: set[int] = set()
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 32, 2)
            if not message:
                return
            if descriptors:
                answer = os.fork()
                if answer == 0:
                    control.close()
                    _become_worker(*descriptors)
                workers.add(answer)
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                workers.remove(int(message))
                answer = _end(int(message))
            control.send(str(answer).encode())
    finally:
        for pid in workers:
            _end(pid)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    os._exit(0)
