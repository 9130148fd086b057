"""Has workers trace, compile and run what `tune inspect` needs, so that this process loads neither DSL nor torch."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fmhatune.build import link
from fmhatune.catalog.families import family_of
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.inspection.layouts import Layouts, Tile
from fmhatune.workers.fork_server import ForkServer, WorkerLost

_SECONDS = 300
_DSL = {"CUTE_DSL_KEEP": "ptx", "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Verification:
    evidence: str
    complaint: str | None

    def __str__(self) -> str:
        where = "in the emulator" if self.evidence == "emulated" else "on the GPU"
        if self.complaint:
            return f"Not verified {where}: {self.complaint}"
        return f"Verified {where}: every value is where the table says, and a GEMM with the identity returns it."


def _in_worker(fork_server: ForkServer, target: str, *arguments: Any) -> Any:
    try:
        return fork_server.run(f"fmhatune.inspection.{target}", *arguments, timeout=_SECONDS)
    except WorkerLost as lost:
        raise UsageError(f"the DSL cannot build this layout: {lost}") from None


def _dsl(module: str, arch: str = "sm100") -> ForkServer:
    if find_spec("cutlass") is None:
        raise UsageError("inspect reads the layouts from the CuTe DSL: install 'nvidia-cutlass-dsl[cu13]'")
    return ForkServer([f"fmhatune.inspection.{module}"], {**_DSL, "CUTE_DSL_ARCH": family_of(arch).target})


def layouts_of(tiles: Sequence[Tile]) -> list[Layouts]:
    with closing(_dsl("trace")) as fork_server:
        return list(_in_worker(fork_server, "trace:describe", list(tiles)))


def verify(probes: Sequence[tuple[Layouts, str]]) -> Verification:
    """Checks each set of layouts with a probe kernel, on the route that is paired with it (`probe.compile_into`)."""
    link.c_compiler()
    card = machine.card_for("sm100") or machine.card_for("sm103")
    evidence = "measured" if card else "emulated"
    runner = ForkServer(["fmhatune.inspection.verify"], {"CUDA_VISIBLE_DEVICES": card.uuid if card else ""})
    with closing(runner), closing(_dsl("probe", card.arch if card else "sm100")) as compiler:
        for layouts, route in probes:
            with tempfile.TemporaryDirectory() as name:
                _in_worker(compiler, "probe:compile_into", Path(name), layouts.tile, route)
                arguments = Path(name), layouts, route, card is not None
                try:
                    complaint = runner.run("fmhatune.inspection.verify:complaint", *arguments, timeout=_SECONDS)
                except WorkerLost as lost:
                    complaint = str(lost)
            if complaint:
                return Verification(evidence, f"width {layouts.tile.width}: {complaint}")
    return Verification(evidence, None)
