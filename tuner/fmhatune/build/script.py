"""A kernel that is a Python function. Its folder says where the function is, as a compiled one's holds its code."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fmhatune.build import cache
from fmhatune_kernels.family import Config

_FILE = "script.json"


@dataclass(frozen=True)
class Script:
    """The `function` in a file, or else the file's launcher for `arch` at one `config`."""

    file: str
    function: str | None = None
    arch: str = ""
    config: Config = field(default_factory=dict)
    source_hash: str = ""

    def folder(self) -> Path:
        described = asdict(self)
        if not cache.is_whole(folder := cache.entry("scripts", described)):
            cache.publish(folder, lambda scratch: (scratch / _FILE).write_text(json.dumps(described)))
        return folder


def script_in(folder: Path | None) -> Script | None:
    return Script(**json.loads((folder / _FILE).read_text())) if folder and (folder / _FILE).is_file() else None
