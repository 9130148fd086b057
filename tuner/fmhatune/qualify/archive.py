"""The one file that a qualification leaves: a .tar.gz whose first member is `qualify.json`. See docs/qualifying.md."""

import gzip
import io
import json
import re
import shutil
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.host.paths import replacing

FORMAT, VERSION = "fmhatune-qualify", 1
JOURNAL, SUMMARY, DATABASE, EXPORT, FAILURES = "qualify.json", "summary.md", "results.db", "export.json", "failures"
_MEMBER = re.compile(rf"{SUMMARY}|{DATABASE}|{EXPORT}|{FAILURES}(/\w[\w.-]*){{2,3}}", re.ASCII)
_GZIP_MAGIC = b"\x1f\x8b"
_MOST_MEMBER_BYTES = 2**30
_UNREADABLE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


def write_archive(path: Path, members: Mapping[str, bytes]) -> None:
    """Writes the members with no owner, and with no file name in the gzip header."""
    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as stream,
        tarfile.open(fileobj=stream, mode="w") as tar,
    ):
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), int(time.time())
            tar.addfile(member, io.BytesIO(data))


def read_journal(text: bytes, source: Path) -> dict[str, Any]:
    try:
        journal = json.loads(text)
    except ValueError:
        journal = None
    if not (isinstance(journal, dict) and journal.get("format") == FORMAT and isinstance(journal.get("version"), int)):
        raise UsageError(f"{source} is not from `tune qualify`")
    if journal["version"] > VERSION:
        raise UsageError(f"{source} has version {journal['version']}, from a newer fmhatune: upgrade")
    return journal


def is_gzip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def unpack(path: Path, into: Path) -> None:
    """Copies out the members that an archive is known to have, and checks that it is whole."""
    if not is_gzip(path):
        raise UsageError(f"{path} is not from `tune qualify`")
    try:
        with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                name = member.name.removeprefix("./")
                wanted = member.isreg() and (name == JOURNAL or _MEMBER.fullmatch(name))
                if wanted and member.size <= _MOST_MEMBER_BYTES and (source := tar.extractfile(member)):
                    (into / name).parent.mkdir(parents=True, exist_ok=True)
                    with (into / name).open("wb") as file:
                        shutil.copyfileobj(source, file)
            while stream.read(2**20):  # The checksum comes last.
                pass
    except _UNREADABLE as error:
        raise UsageError(f"{path} is damaged, or is not from `tune qualify`: {error}") from error
    read_journal((into / JOURNAL).read_bytes() if (into / JOURNAL).exists() else b"", path)


@contextmanager
def as_databases(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """The paths, with each archive's database, in a temporary folder, in place of the archive."""
    with tempfile.TemporaryDirectory() as scratch:
        databases = list(paths)
        for number, path in enumerate(paths):
            if is_gzip(path):
                unpack(path, folder := Path(scratch, str(number)))
                databases[number] = folder / DATABASE
                if not databases[number].exists():
                    raise UsageError(f"the archive {path} has no {DATABASE}")
        yield databases
