"""The launches that a peer's function makes, as `tracing` wrote them to a folder. Replaying them needs no DSL.

The folder's main kernel is kernel.so, with kernel.o and kernel.ptx for the emulator. Any other kernel is NAME.so, with
those two files in the subfolder NAME. call.json lists the `scratch` tensors that the function allocates and its
`launches`. If there is one launch and no scratch, it holds just that launch's arguments.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmhatune.emulator import Launch

MAIN = "kernel"
FILE = "call.json"


@dataclass(frozen=True)
class PeerLaunch:
    """One call of a compiled kernel. `code` is the folder with its object file and its PTX."""

    library: Path
    code: Path
    arguments: list[Any]

    def capture(self) -> list["Launch"]:
        """The launches that its host code makes, for the emulator. The arguments must be on the CPU."""
        import torch

        from fmhatune.emulator import capture_all

        names = [f"tensor {number}" for number in range(sum(map(torch.is_tensor, self.arguments)))]
        return capture_all(self.code, self.arguments, names)


def code_folder(folder: Path, kernel: str) -> Path:
    return folder if kernel == MAIN else folder / kernel


def write_recording(folder: Path, scratch: dict[str, Any], launches: list[dict[str, Any]]) -> None:
    simple = len(launches) == 1 and not scratch
    content = launches[0]["arguments"] if simple else {"scratch": scratch, "launches": launches}
    (folder / FILE).write_text(json.dumps(content))


def _filled(slot: Any, values: Mapping[str, Any]) -> Any:
    """An argument from its slot: a value's name, a view of a named tensor, a list of slots, or a constant."""
    if isinstance(slot, list):
        return tuple(_filled(item, values) for item in slot)
    if isinstance(slot, dict):
        tensor = values[slot["of"]]
        return tensor.as_strided(slot["shape"], slot["strides"], tensor.storage_offset() + slot["offset"])
    return values[slot] if isinstance(slot, str) else slot


class Recording:
    """The recording in one folder."""

    def __init__(self, folder: Path) -> None:
        content = json.loads((folder / FILE).read_text())
        if isinstance(content, list):
            content = {"scratch": {}, "launches": [{"kernel": MAIN, "arguments": content}]}
        self._folder, self._scratch, self._launches = folder, content["scratch"], content["launches"]

    def launches(self, values: Mapping[str, Any], zeros: Callable[..., Any] | None = None) -> list[PeerLaunch]:
        """The launches for these inputs and outputs. Scratch is allocated anew, as the peer does on every call.

        `zeros` makes all of it in torch's place, from a shape and a `dtype`.
        """
        import torch

        named = dict(values)
        for name, tensor in self._scratch.items():
            allocate = zeros or partial(torch.zeros if tensor["zeroed"] else torch.empty, device=values["q"].device)
            named[name] = allocate(tensor["shape"], dtype=getattr(torch, tensor["dtype"]))
        return [
            PeerLaunch(
                self._folder / f"{launch['kernel']}.so",
                code_folder(self._folder, launch["kernel"]),
                list(_filled(launch["arguments"], named)),
            )
            for launch in self._launches
        ]
