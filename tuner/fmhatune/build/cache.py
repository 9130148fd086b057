"""Folders of compiled code that appear whole or not at all, and are checked before each use."""

import contextlib
import hashlib
import json
import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fmhatune.errors import UsageError
from fmhatune.host.paths import cache_dir

_FORMAT = 1
_HASHES = "hashes.json"
_LEAST_FREE_BYTES = 8 * 2**20
_ABANDONED_SECONDS = 3600


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entry(kind: str, *identity: object) -> Path:
    """The cache folder of the thing that `identity` describes completely.

    Host code is native, so the CPU counts too.
    """
    text = json.dumps([_FORMAT, platform.machine(), *identity], sort_keys=True)
    return cache_dir() / kind / hashlib.sha256(text.encode()).hexdigest()[:32]


def is_whole(folder: Path) -> bool:
    try:
        return all(
            sha256(folder / name) == digest for name, digest in json.loads((folder / _HASHES).read_text()).items()
        )
    except (OSError, ValueError, AttributeError):
        return False


def require_room(folder: Path) -> None:
    """Raises if the cache's disk is full. A build that fails for that reason must not be stored against its variant."""
    if shutil.disk_usage(folder.parent).free < _LEAST_FREE_BYTES:
        raise UsageError(f"the disk that holds {cache_dir()} is full: free some of it, or set FMHATUNE_CACHE")


def _sweep(parent: Path) -> None:
    """Removes the scratch folders that killed processes have left."""
    for scratch in parent.glob(".part-*"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def publish(folder: Path, fill: Callable[[Path], object]) -> None:
    """Has `fill` write a scratch folder, which then takes the name. Of two processes that race, the first wins."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _sweep(folder.parent)
        scratch = Path(tempfile.mkdtemp(prefix=".part-", dir=folder.parent))
    except OSError as error:
        raise UsageError(f"cannot write the cache at {folder.parent}: {error.strerror}; set FMHATUNE_CACHE") from error
    try:
        fill(scratch)
        files = [path for path in scratch.rglob("*") if path.is_file()]
        (scratch / _HASHES).write_text(json.dumps({str(path.relative_to(scratch)): sha256(path) for path in files}))
        if folder.exists() and not is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            scratch.rename(folder)
        except OSError:
            if not is_whole(folder):
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
