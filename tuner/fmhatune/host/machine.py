"""This machine's GPUs, seen through NVML so that asking starts no CUDA context."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from fmhatune.catalog.families import ARCH_WITHOUT_GPU, ARCHS, families_in, family_of
from fmhatune.errors import UsageError
from fmhatune.host import nvml
from fmhatune.host.nvml import Board
from fmhatune.host.nvml import Card as Card

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_HIDE_THE_REST = ("", "-1", "none", "NoDevFiles")  # what people and schedulers write to mean no more GPUs


def _named(boards: list[Board], word: str) -> Board | None:
    """What one word of CUDA_VISIBLE_DEVICES names. As in CUDA, a GPU in MIG mode stands for its first slice."""
    for index, board in enumerate(boards):
        if word == str(index) or (word and board.uuid.startswith(word)):
            return replace(board, cards=board.cards[:1])
        if slices := [card for card in board.cards if word and card.uuid.startswith(word)]:
            return replace(board, cards=slices[:1])
    return None


def _visible_boards(boards: list[Board], selection: str | None) -> list[Board]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves.

    Like CUDA, it takes indices or starts of UUIDs, up to the first that names no card.
    """
    if selection is None or not boards:
        return boards
    chosen = []
    for word in map(str.strip, selection.split(",")):
        if board := _named(boards, word):
            chosen.append(board)
            continue
        if word not in _HIDE_THE_REST:
            nameless = [fault for board in boards if not board.uuid for fault in board.faults]
            chosen.append(Board(faults=[f"CUDA_VISIBLE_DEVICES has {word!r}, which names no working GPU", *nameless]))
        break
    return chosen


def visible(cards: list[Card], selection: str | None) -> list[Card]:
    """Those of some whole cards that a value of CUDA_VISIBLE_DEVICES leaves."""
    boards = _visible_boards([Board(card.uuid, [card]) for card in cards], selection)
    return [card for board in boards for card in board.cards]


@cache
def survey() -> list[Board]:
    return _visible_boards(nvml.boards(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def cards() -> tuple[Card, ...]:
    """The visible GPUs and MIG slices that answer."""
    return tuple(dict.fromkeys(card for board in survey() for card in board.cards))


def unusable() -> str | None:
    """One line that says which GPUs are present and cannot be used, and why. None if there is no such GPU."""
    return "; ".join(dict.fromkeys(fault for board in survey() for fault in board.faults)) or None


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


def sm_count(arch: str) -> int | None:
    """The SMs of this machine's first card of the architecture, if it has one that tells."""
    card = card_for(arch)
    return card.sm_count if card else None


def gpu_arch() -> str | None:
    """The architecture of the first GPU for which there is a generator."""
    return next((card.arch for card in cards() if card.arch in ARCHS), None)


def resolve_arch(arch: str, family: Path | None = None) -> str:
    """The architecture that `--arch` stands for. A user's own generator decides it."""
    if family:
        own = list(dict.fromkeys(each.arch for each in families_in(family)))
        if arch not in ("auto", *own):
            raise UsageError(f"{family} is for arch {' or '.join(own)}, not {arch}")
        return next(each for each in (arch, gpu_arch(), ARCH_WITHOUT_GPU, *own) if each and each in own)
    return family_of((gpu_arch() or ARCH_WITHOUT_GPU) if arch == "auto" else arch).arch


@cache
def installed(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def cores() -> int:
    """The cores that this process may keep busy. A container often sees all its host's, and has a quota of fewer."""
    allowed = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # With no quota, the file is missing or starts with "max".
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(allowed, math.ceil(quota / period))
    return allowed
