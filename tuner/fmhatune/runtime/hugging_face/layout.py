"""Finds the kernel call that shows every query just the keys that a mask gives it.

Once padding is taken out, a query sees a run of keys. Queries whose runs overlap belong to one sequence. A causality
and a window are then tried on those sequences, and taken only if they give back every run, so nothing is assumed about
how a model made its mask.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fmhatune.runtime.hugging_face.masks import Description, is_static
from fmhatune_kernels.problem import MAX_LENGTH, Window

Indices = NDArray[np.int64]


class Packing(NamedTuple):
    """The queries or the keys of a packed call: their (batch, row) indices, and where each sequence starts."""

    places: tuple[Tensor, Tensor]
    starts: Tensor
    longest: int


class Layout(NamedTuple):
    """A packed call if it has `packed` queries and keys, and else a dense one on `keys` of each batch entry."""

    causal: bool
    window: Window | None
    keys: slice = slice(None)
    packed: tuple[Packing, Packing] | None = None


def _reach(causal: bool, window: Window | None) -> Window:
    return window or (MAX_LENGTH, 0 if causal else MAX_LENGTH)


class _Sequences:
    """Some queries, grouped into sequences. Query i sees the real keys from `start[i]` up to `stop[i]`.

    Queries are numbered through the whole batch, and so are keys, but without their padding.
    """

    def __init__(self, chosen: NDArray[np.bool_], start: Indices, stop: Indices) -> None:
        self.queries = np.flatnonzero(chosen)
        self.start, self.stop = start[chosen], stop[chosen]
        begins = self.start >= np.append(0, self.stop)[:-1]
        self.query_starts = np.append(np.flatnonzero(begins), len(self.queries))
        self.query_counts = np.diff(self.query_starts)
        self.first_keys = self.start[self.query_starts[:-1]]
        self.key_stops = self.stop[self.query_starts[1:] - 1]
        # The kernels align a sequence's last query with its last key.
        shifts = self.key_stops - self.query_starts[1:]
        self.faced = np.arange(len(self.queries)) + shifts.repeat(self.query_counts)

    def follow(self, causal: bool, window: Window | None) -> bool:
        """Whether a kernel of this kind shows each query its keys and no others."""
        left, right = _reach(causal, window)
        start = np.maximum(self.faced - left, self.first_keys.repeat(self.query_counts))
        stop = np.minimum(self.faced + right + 1, self.key_stops.repeat(self.query_counts))
        return np.array_equal(start, self.start) and np.array_equal(stop, self.stop)

    def narrowest_window(self) -> tuple[bool, Window]:
        left = int((self.faced - self.start).max(initial=0))
        right = int((self.stop - 1 - self.faced).max(initial=0))
        return right == 0, (left, right)

    def keys(self) -> tuple[Indices, Indices]:
        """The keys of all the sequences, end to end, and where each sequence starts among them."""
        counts = self.key_stops - self.first_keys
        starts = np.append(0, counts.cumsum())
        return np.arange(starts[-1]) + (self.first_keys - starts[:-1]).repeat(counts), starts


def _packing(tokens: Indices, starts: Indices, length: int, device: torch.device) -> Packing:
    entries, rows = (torch.tensor(part, device=device) for part in np.divmod(tokens, length))
    longest = int(np.diff(starts).max(initial=0))
    return Packing((entries, rows), torch.tensor(starts, dtype=torch.int32, device=device), longest)


def _arrange(sequences: _Sequences, real: NDArray[np.bool_], queries: int, device: torch.device) -> dict[str, Any]:
    """Dense if every batch entry is one sequence with all its queries and the same run of keys, and else packed."""
    batch, length = real.shape
    chosen, key_starts = sequences.keys()
    keys = np.flatnonzero(real)[chosen]
    if np.array_equal(sequences.query_starts, np.arange(batch + 1) * queries):
        run = slice(int(keys[0]), int(keys[0] + key_starts[1]))
        if np.array_equal(keys, np.arange(real.size).reshape(real.shape)[:, run].ravel()):
            return {"keys": run}
    packed_queries = _packing(sequences.queries, sequences.query_starts, queries, device)
    return {"packed": (packed_queries, _packing(keys, key_starts, length, device))}


def _document_bounds(documents: Indices, shape: tuple[int, int, int]) -> tuple[Indices, Indices]:
    """For each query, the first key of its document and the end of it, within its batch entry."""
    batch, queries, keys = shape
    starts, key_starts = documents
    lengths = np.diff(starts)
    if queries != keys or not np.array_equal(starts, key_starts):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be equal, with no earlier keys in a cache")
    if lengths.sum() != batch * queries or starts[0] != 0 or (lengths < 0).any():
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the {batch * queries} tokens that there are")
    entry_starts = np.arange(batch)[:, None] * queries
    first, stop = (bound.repeat(lengths).reshape(batch, queries) - entry_starts for bound in (starts[:-1], starts[1:]))
    return first, stop


@dataclass(frozen=True)
class _Request:
    """A mask, and the tensors that it is for. Equal requests have equal layouts."""

    shape: tuple[int, int, int]
    device: torch.device
    contents: tuple[Any, ...]
    mask: Description = field(compare=False)
    documents: Tensor | None = field(compare=False)


def _visible(request: _Request) -> tuple[Indices, Indices, Indices]:
    """For each query: the key at its own position, the first key that it sees, and the end of those, with padding."""
    (batch, queries, keys), mask = request.shape, request.mask
    own = np.arange(queries) + (keys - queries if mask.first_query is None else int(mask.first_query))
    if mask.spans is None:
        left, right = _reach(mask.causal, mask.window)
        first, stop = own - left, own + right + 1
    else:
        first, count = mask.spans.numpy()
        if (first < 0).any():
            raise ValueError("the mask hides keys between others that a query sees")
        stop = first + count
    if request.documents is not None:
        document_first, document_stop = _document_bounds(request.documents.numpy(), request.shape)
        first, stop = np.maximum(first, document_first), np.minimum(stop, document_stop)
    first, stop = (np.broadcast_to(bound.clip(0, keys), (batch, queries)) for bound in (first, stop))
    return own, first, stop


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _solve(request: _Request) -> Layout:
    (batch, queries, keys), mask = request.shape, request.mask
    own, first, stop = _visible(request)
    marks = np.broadcast_to(1 if mask.real is None else mask.real.numpy(), (batch, keys))
    real, covered = marks > 0, np.count_nonzero(marks[0] >= 0)
    if mask.causal and covered <= own[-1] < keys:
        raise ValueError(f"the attention mask covers {covered} of the {own[-1] + 1} keys")

    real_before = np.append(0, real.cumsum())
    entry_starts = np.arange(batch)[:, None] * keys
    start, end = real_before[entry_starts + first], real_before[entry_starts + stop]
    sees_keys = start < end
    # Under a causal mask or a window, padding among the queries would shift the others, and is left out.
    is_padding = (first <= own) & (own < stop) & ~real[:, own.clip(0, keys - 1)]
    choices = [_Sequences(sees_keys, start, end), _Sequences(sees_keys & ~is_padding, start, end)]

    usual = [(mask.causal, mask.window), (True, None), (False, None)]
    attempts = [(sequences, kind) for kind in usual for sequences in choices]
    attempts += [(sequences, sequences.narrowest_window()) for sequences in reversed(choices)]
    for sequences, (causal, window) in attempts:
        if sequences.follow(causal, window):
            return Layout(causal, window, **_arrange(sequences, real, queries, request.device))
    if mask.window and mask.spans is None:
        raise ValueError("there is padding in the middle of a sequence, under a sliding window")
    raise ValueError("the mask is more than causality, a window, padding and packed documents")


def layout_of(mask: Description, documents: Tensor | None, shape: tuple[int, int, int], device: torch.device) -> Layout:
    """The call for (batch, queries, keys), where `documents` stacks any `cu_seq_lens_q` and `cu_seq_lens_k`.

    It is remembered by the mask's values, and so worked out once for all the layers. The tensors' identity would not
    do, since compiled code reuses its buffers.
    """
    if is_static(mask, documents):
        return Layout(mask.causal, mask.window)
    tensors = (mask.spans, mask.real, mask.first_query, documents)
    values = [None if tensor is None else (tensor.shape, tensor.numpy().tobytes()) for tensor in tensors]
    return _solve(_Request(shape, device, (mask.causal, mask.window, *values), mask, documents))
