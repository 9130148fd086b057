"""A compiled variant: a folder with its library, its object file, its PTX and `meta.json`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fmhatune.records import Resources, Variant
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.signature import Signature, signature_from_json, signature_to_json

# The library runs on a GPU. The emulator needs the other two.
FILES = ("kernel.so", "kernel.o", "kernel.ptx")
_META = "meta.json"


@dataclass(frozen=True)
class Artifact:
    """A variant as it was built. A failed build has an `error`, and neither files nor a signature."""

    folder: Path
    variant: Variant
    resources: Resources
    error: str | None = None
    signature: Signature = ()

    def to_json(self) -> dict[str, Any]:
        return {
            **self.variant.to_json(),
            "resources": asdict(self.resources),
            "error": self.error,
            "signature": signature_to_json(self.signature),
        }

    @classmethod
    def from_json(cls, folder: Path, meta: dict[str, Any]) -> "Artifact":
        variant = Variant(meta["arch"], Spec(**meta["spec"]), dict(meta["config"]))
        signature = signature_from_json(meta.get("signature"), variant.spec)
        return cls(folder, variant, Resources(**meta["resources"]), meta["error"], signature)


def write_meta(artifact: Artifact, folder: Path) -> None:
    (folder / _META).write_text(json.dumps(artifact.to_json()))


def read_artifact(folder: Path) -> Artifact:
    return Artifact.from_json(folder, json.loads((folder / _META).read_text()))
