"""This machine's GPU, seen through NVML so that asking starts no CUDA context."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fmhatune.catalog.families import ARCH_WITHOUT_GPU, ARCHS, families_in, family_of
from fmhatune.errors import UsageError


@dataclass(frozen=True)
class Card:
    name: str
    arch: str
    driver: str
    uuid: str
    memory_bytes: int

    @property
    def model(self) -> tuple[str, str]:
        return self.name, self.driver


def _describe(nvml: Any, index: int) -> Card:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Card(
        name=nvml.nvmlDeviceGetName(handle),
        arch=f"sm{major}{minor}",
        driver=nvml.nvmlSystemGetDriverVersion(),
        uuid=nvml.nvmlDeviceGetUUID(handle),
        memory_bytes=nvml.nvmlDeviceGetMemoryInfo(handle).total,
    )


def visible(cards: list[Card], selection: str | None) -> list[Card]:
    """The cards that CUDA_VISIBLE_DEVICES leaves.

    Like CUDA, it takes indices or starts of UUIDs, up to the first that names no card.
    """
    if selection is None:
        return cards
    chosen = []
    for word in map(str.strip, selection.split(",")):
        named = [card for i, card in enumerate(cards) if word == str(i) or (word and card.uuid.startswith(word))]
        if not named:
            break
        chosen.append(named[0])
    return chosen


@cache
def cards() -> tuple[Card, ...]:
    import pynvml

    try:
        pynvml.nvmlInit()
        found = [_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return ()
    return tuple(visible(found, os.environ.get("CUDA_VISIBLE_DEVICES")))


def chosen_cards(devices: str) -> list[Card]:
    """The cards that `--devices` names, as `all` or `0,1`. Numbers count the cards that CUDA_VISIBLE_DEVICES leaves."""
    if not (here := cards()):
        raise UsageError("--devices needs a GPU, and there is none: see `tune doctor`")
    if devices.strip().lower() == "all":
        return [card for card in here if card.arch in ARCHS] or list(here)
    numbered, words = {str(number): card for number, card in enumerate(here)}, map(str.strip, devices.split(","))
    try:
        return [numbered[word] for word in dict.fromkeys(words)]
    except KeyError as error:
        raise UsageError(f"--devices takes all, or numbers among {', '.join(numbered)}, not {error}") from None


def card_for(arch: str) -> Card | None:
    return next((card for card in cards() if card.arch == arch), None)


def gpu_arch() -> str | None:
    """The architecture of the first GPU for which there is a generator."""
    return next((card.arch for card in cards() if card.arch in ARCHS), None)


def resolve_arch(arch: str, family: Path | None = None) -> str:
    """The architecture that `--arch` stands for. A user's own generator decides it."""
    if family:
        if arch not in ("auto", own := families_in(family)[0].arch):
            raise UsageError(f"{family} is for arch {own}, not {arch}")
        return own
    return family_of((gpu_arch() or ARCH_WITHOUT_GPU) if arch == "auto" else arch).arch


@cache
def installed(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def cores() -> int:
    return len(os.sched_getaffinity(0))
