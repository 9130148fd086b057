"""Attention over a cache by its definition: append, gather each sequence's keys, and attend to them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import torch

from fmhatune.launch.call import DTYPES, Call
from fmhatune.operations.forward import tolerance
from fmhatune.operations.forward.reference import Reference, packed, reference_for
from fmhatune.operations.operation import Case
from fmhatune.records import Verdict

_FP8 = DTYPES["fp8"]


class Answer(NamedTuple):
    """The right O and LSE, and the pools as appending leaves them."""

    attention: Reference
    pools: dict[str, torch.Tensor]


def stored(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Rows of (..., kv_heads, hd) as an e4m3 cache holds them: divided by their head's scale, and saturated."""
    largest = torch.finfo(_FP8).max
    return (values.float() / scale[:, None]).clamp_(-largest, largest).to(_FP8)


def bits_of(pool: torch.Tensor) -> torch.Tensor:
    return pool.view(torch.int8 if pool.itemsize == 1 else torch.int16)


class _Cache:
    """A call's cache. A slot that lies outside the tensors is never written, and reads as zeros."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.pools = {name: call[name].clone() if call["append"] else call[name] for name in "kv"}
        self._pages, self._page_size = call["k"].shape[:2]
        own_pages = torch.arange(self._pages, device=call["k"].device)[:, None]
        self._table = call["page_table"] if call["paged"] else own_pages
        self.capacity = self._table.shape[1] * self._page_size

    def _slots(self, sequence: int, start: int, end: int) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """Which of these keys have a slot, and their pages and places."""
        keys = torch.arange(start, end, device=self._table.device)
        pages = self._table[sequence, keys.clamp(max=self.capacity - 1) // self._page_size].long()
        exists = (keys < self.capacity) & (pages >= 0) & (pages < self._pages)
        return exists, (pages[exists], keys[exists] % self._page_size)

    def append(self, name: str, sequence: int, start: int, rows: torch.Tensor) -> None:
        exists, slots = self._slots(sequence, start, start + len(rows))
        scale = self._call.get(f"{name}_scale")
        bits_of(self.pools[name])[slots] = bits_of(rows if scale is None else stored(rows, scale))[exists]

    def gather(self, name: str, sequence: int, length: int) -> torch.Tensor:
        exists, slots = self._slots(sequence, 0, length)
        pool: torch.Tensor = self.pools[name]
        scale: torch.Tensor | None = self._call.get(f"{name}_scale")
        rows = pool.new_zeros((length, *pool.shape[2:]), dtype=torch.float32 if scale is None else torch.float64)
        rows[exists] = bits_of(pool)[slots].view(pool.dtype).to(rows.dtype)
        return rows if scale is None else rows * scale[:, None]


def _sequences(call: Call, name: str) -> list[torch.Tensor]:
    """Each sequence's rows of Q, or of the new K or V."""
    if not call["packed"]:
        return list(call[name])
    return [call[name][0, start:end] for start, end in pairwise(call["starts_q"].tolist())]


def right_answer(case: Case, call: Call) -> Answer:
    cache, attend = _Cache(call), reference_for(case.problem, call)
    lengths = call["lengths"].clamp(0, cache.capacity).tolist()
    if call["append"]:
        for sequence, new in enumerate(zip(_sequences(call, "k_new"), _sequences(call, "v_new"), strict=True)):
            for name, rows in zip("kv", new, strict=True):
                cache.append(name, sequence, lengths[sequence], rows)
            lengths[sequence] += len(new[0])
    answers = [
        attend(q[None], *(cache.gather(name, sequence, lengths[sequence])[None] for name in "kv"))
        for sequence, q in enumerate(_sequences(call, "q"))
    ]
    if call["packed"]:
        return Answer(packed(answers), cache.pools)
    o, lse, plain_error = zip(*((each.o, each.lse, each.plain_error) for each in answers), strict=True)
    return Answer(Reference(torch.cat(o), torch.cat(lse), torch.cat(plain_error)), cache.pools)


def compare(outputs: Mapping[str, torch.Tensor], right_answer: Answer) -> Verdict:
    """Holds O and the LSE to the forward pass's tolerance, and a pool that was appended to, to its very bits."""
    for name, pool in right_answer.pools.items():
        if name in outputs and (wrong := (bits_of(outputs[name]) != bits_of(pool)).any(-1).any(-1)).any():
            page, slot = wrong.nonzero()[0].tolist()
            return Verdict(
                "wrong", None, f"the {name.upper()} cache is wrong after appending, at page {page}, slot {slot}"
            )
    return tolerance.compare(outputs, right_answer.attention)
