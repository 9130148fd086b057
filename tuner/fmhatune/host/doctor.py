"""What this machine can do, and how to get the rest."""

import itertools
import os
from dataclasses import dataclass

from fmhatune.build import link
from fmhatune.catalog.families import ARCHS
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.host.machine import installed
from fmhatune.host.paths import cache_dir
from fmhatune.workers.fork_server import ForkServer, WorkerLost

_OLDEST_DRIVER = 580  # for CUDA 13
_EXTRAS = (
    ("fa4 peer", "fa4", ("flash-attn-4",), ""),
    ("report", "report", ("plotly",), ""),
    ("serve", "serve", ("plotly", "fastapi", "uvicorn"), ""),
    ("notebook", "notebook", ("plotly", "ipywidgets", "jupyterlab"), ""),
    ("transformers", "transformers", ("transformers",), ""),
    ("ray", "ray", ("ray",), "; Ray installs a `tune` of its own, so type `fmhatune` for this program"),
)


@dataclass(frozen=True)
class Ability:
    name: str
    ok: bool
    detail: str


def torch_cuda() -> str | None:
    """The CUDA version that torch can use here, or None. This runs in a worker."""
    import torch

    return torch.version.cuda if torch.cuda.is_available() else None


def _compile() -> Ability:
    try:
        link.runtime_archive()
        link.c_compiler()
    except UsageError as error:
        return Ability("compile", False, str(error))
    return Ability("compile", True, f"CuTe DSL {installed('nvidia-cutlass-dsl')} for {', '.join(ARCHS)}")


def _emulate() -> Ability:
    from fmhatune.emulator.toolchain import cxx_compiler

    try:
        cxx_compiler()
    except UsageError as error:
        return Ability("emulate", False, str(error))
    return Ability("emulate", True, "kernels can be checked on the CPU, which gives no times")


def _obstacle(card: machine.Card) -> str | None:
    if int(card.driver.partition(".")[0]) < _OLDEST_DRIVER:
        return f"driver {card.driver} is too old: CUDA 13 needs {_OLDEST_DRIVER} or later"
    fork_server = ForkServer(env={"CUDA_VISIBLE_DEVICES": card.uuid})
    try:
        cuda = fork_server.run(f"{__name__}:torch_cuda", timeout=120)
    except WorkerLost as lost:
        return f"torch did not start: {lost}"
    finally:
        fork_server.close()
    return None if str(cuda).startswith("13") else f"torch {installed('torch')} has no CUDA 13: install a build with it"


def _measure() -> Ability:
    card = next((card for card in machine.cards() if card.arch in ARCHS), None)
    if card is None:
        found = machine.unusable() or "found no NVIDIA GPU"
        advice = "timing needs an H100, H200, B200 or B300: run `tune build` here and `tune fmha --bundle` there"
        return Ability("measure", False, f"{found}; {advice}")
    obstacle = _obstacle(card)
    return Ability("measure", not obstacle, obstacle or f"{card.name} ({card.arch}), driver {card.driver}")


def _extra(name: str, extra: str, packages: tuple[str, ...], note: str) -> Ability:
    if all(map(installed, packages)):
        return Ability(name, True, ", ".join(f"{package} {installed(package)}" for package in packages) + note)
    return Ability(name, False, f"optional: install 'fmhatune[{extra}]'{note}")


def _cache() -> Ability:
    nearest = next(folder for folder in (cache_dir(), *cache_dir().parents) if folder.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return Ability("cache", writable, f"{cache_dir()}{'' if writable else ' cannot be written: set FMHATUNE_CACHE'}")


def examine() -> list[Ability]:
    return [_compile(), _emulate(), _measure(), _cache(), *itertools.starmap(_extra, _EXTRAS)]
