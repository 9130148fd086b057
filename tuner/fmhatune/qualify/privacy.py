"""Takes paths, the host's and the user's names and cards' ids out of the messages that leave a machine."""

import getpass
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fmhatune.host.paths import cache_dir

_REST_OF_PATH = r"""[^\s'"`,;:()]*"""
_CARD_ID = re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*")
_MESSAGES = ("detail", "error", "errors", "reason", "unusable")  # the fields that hold other programs' words


def scrubber() -> Callable[[str], str]:
    """A function that gives a message with `<path>`, `<name>` and `<card>` for what would identify this machine."""
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    folders = sorted(map(str, (Path.cwd(), Path("~").expanduser(), cache_dir())), key=len, reverse=True)
    # The folders are named whole, since they may hold spaces.
    starts = "|".join([*(re.escape(folder) for folder in folders if len(folder) > 1), r"[~.]*/(?=[\w.])"])
    path = re.compile(rf"(?<![\w>])(?:{starts}){_REST_OF_PATH}")
    words = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
    name = re.compile(rf"(?<![a-z0-9<])(?:{words})(?![a-z0-9])", re.IGNORECASE)
    return lambda text: name.sub("<name>", _CARD_ID.sub("<card>", path.sub("<path>", text)))


def scrubbed(value: Any, scrub: Callable[[str], str], is_message: bool = False) -> Any:
    """A JSON value with its messages scrubbed."""
    if isinstance(value, dict):
        return {key: scrubbed(each, scrub, key in _MESSAGES) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(each, scrub, is_message) for each in value]
    return scrub(value) if is_message and isinstance(value, str) else value
