"""Where fmhatune keeps files, and how it writes them without ever leaving half of one."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fmhatune.errors import UsageError


def cache_dir() -> Path:
    """The root of the cache of compiled code. It may not exist yet."""
    if chosen := os.environ.get("FMHATUNE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fmhatune"


def shipped(folder: str) -> Path:
    """A folder at the top of the project. A wheel has its copy inside the package."""
    package = Path(__file__).parents[1]
    return package / "shipped" / folder if (package / "shipped").is_dir() else package.parents[1] / folder


def is_sqlite(path: Path) -> bool:
    magic = b"SQLite format 3\0"
    try:
        with path.open("rb") as file:
            return file.read(len(magic)) == magic
    except OSError:
        return False


def followed(path: Path) -> Path:
    """The absolute path that `path` leads to through symbolic links. Nothing need exist there."""
    return Path(os.path.realpath(path))


def can_write_beside(path: Path) -> bool:
    folder = next((parent for parent in path.absolute().parents if parent.exists()), path)
    return folder.is_dir() and os.access(folder, os.W_OK)


def require_writable(path: Path) -> None:
    """For a file that is about to be replaced. A slip of `--out` must not cost a database."""
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a plain file'}")
    if followed(path).is_symlink():
        raise UsageError(f"cannot write {path}: its symbolic links form a loop")
    if is_sqlite(path):
        raise UsageError(f"{path} is a database, and will not be overwritten")
    if not can_write_beside(followed(path)):
        raise UsageError(f"cannot write {path}: its folder cannot be made or written")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` if the block ends well, and vanishes if not.

    A symbolic link stays, and the file that it names is replaced. That file keeps its mode, and its owner if it can.
    """
    require_writable(path)
    target = followed(path)
    old = target.stat() if target.exists() else None
    scratch = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch(0o600 if old else 0o666)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    try:
        yield scratch
        if old:
            with suppress(OSError):
                os.chown(scratch, old.st_uid, old.st_gid)
            scratch.chmod(stat.S_IMODE(old.st_mode))
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
