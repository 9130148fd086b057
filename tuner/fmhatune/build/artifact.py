"""A compiled variant: a folder with its library, its object file, its PTX and `meta.json`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fmhatune.records import Resources, Variant
from fmhatune_kernels.problem import Spec

# The library runs on a GPU. The emulator needs the other two.
FILES = ("kernel.so", "kernel.o", "kernel.ptx")


@dataclass(frozen=True)
class Artifact:
    """A failed build has an `error`, and no files."""

    folder: Path
    variant: Variant
    resources: Resources
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self.variant), "resources": asdict(self.resources), "error": self.error}

    @classmethod
    def from_json(cls, folder: Path, meta: dict[str, Any]) -> "Artifact":
        variant = Variant(meta["arch"], Spec(**meta["spec"]), dict(meta["config"]))
        return cls(folder, variant, Resources(**meta["resources"]), meta["error"])


def read_artifact(folder: Path) -> Artifact:
    return Artifact.from_json(folder, json.loads((folder / "meta.json").read_text()))
