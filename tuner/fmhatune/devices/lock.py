"""One job at a time on each GPU, among all the tuners on a machine."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def exclusive(uuid: str) -> Iterator[None]:
    """Holds a GPU's lock file.

    The system releases it however its holder ends, and any user who can read it can take it.
    """
    path = Path(tempfile.gettempdir(), f"fmhatune-{uuid}.lock")
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        os.fchmod(descriptor, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
