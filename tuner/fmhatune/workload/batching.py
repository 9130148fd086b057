"""A simple model of continuous batching, which turns a log of requests into a few weighted attention calls.

The server always has `batch` sequences under way. A prompt is read in chunks, and its last chunk gives the first token
of the output. Every later token takes one decode. Some servers give each prompt a step of its own, and others add its
first chunk to a step of the other sequences' decodes, so the weights are the mean of the two.
"""

from collections.abc import Mapping

import numpy as np

from fmhatune.workload.layers import Parts
from fmhatune.workload.request_log import Request

CHUNK = 8192  # tokens of a prompt in one step
_USUAL_BATCH = 64
_MOST_KEYS = 2**19  # in a batch of the default size, so that any card has room to check it
_DECODE_GROUPS, _PROMPT_GROUPS = 3, 2
_SIGNIFICANT_BITS = 3

Steps = list[tuple[Parts, float]]  # The sizes of each kind of step, and its share of all steps.


def _rounded(length: float, longest: int) -> int:
    """A round length within an eighth of this one, so that logs that are alike give the same problems."""
    unit = 2 ** max(int(length).bit_length() - _SIGNIFICANT_BITS, 0)
    return int(min(max(round(length / unit), 1) * unit, longest))


def _group_means(first: np.ndarray, last: np.ndarray, counts: np.ndarray, groups: int) -> list[float]:
    """Sorts lengths into groups of equal size, and gives each one's mean.

    The lengths are the runs from `first` to `last`, each `counts` times. They are too many to list.
    """
    edges, places = np.unique(np.concatenate([first, last + 1]), return_inverse=True)
    # Every length from one edge up to the next occurs equally often.
    occurrences = np.cumsum(np.bincount(places, np.concatenate([counts, -counts])))[:-1]
    starts, sizes = edges[:-1], occurrences * np.diff(edges)
    before = np.cumsum(sizes) - sizes

    def sum_of_shortest(count: float) -> float:
        taken = np.clip(count - before, 0, sizes)
        whole, part = np.divmod(taken, np.maximum(occurrences, 1))
        return float(np.sum(taken * starts + occurrences * whole * (whole - 1) / 2 + part * whole))

    size = sizes.sum() / groups
    return list(np.diff([sum_of_shortest(size * group) for group in range(groups + 1)]) / size)


class Traffic:
    """What a log asks of attention: its decodes, the first chunks of its prompts, and their later chunks."""

    def __init__(self, requests: Mapping[Request, int]) -> None:
        prompts, outputs = np.array(list(requests), dtype=np.int64).T
        counts = np.array(list(requests.values()), dtype=np.float64)
        decodes = np.maximum(outputs - 1, 0)
        self._requests, self._decodes = float(counts.sum()), float(counts @ decodes)
        self._longest = int((prompts + decodes).max())
        self._contexts = _group_means(prompts + 1, prompts + decodes, counts, _DECODE_GROUPS) if self._decodes else []

        first = np.minimum(prompts, CHUNK)
        means = _group_means(first, first, counts, _PROMPT_GROUPS)
        self._first_chunks = [_rounded(mean, int(first.max())) for mean in means]

        later = (prompts - 1) // CHUNK
        self._later_chunks: Steps = []
        if chunks := float(counts @ later):
            keys = CHUNK * (later * (later + 1) / 2 - 1) + prompts  # of a prompt's later chunks together
            seq = _rounded(counts @ (prompts - first) / chunks, CHUNK)
            seq_k = _rounded((counts * (later > 0)) @ keys / chunks, int(prompts.max()))
            self._later_chunks = [({"seq": seq, "seq_k": seq_k, "batch": 1}, chunks)]

    @property
    def default_batch(self) -> int:
        """The usual number of sequences, halved while the cache of the longest ones would be too large."""
        batch = _USUAL_BATCH
        while batch > 1 and batch * max(self._contexts, default=0) > _MOST_KEYS:
            batch //= 2
        return batch

    def steps(self, batch: int) -> Steps:
        """The decode, prefill and mixed steps of a server that has `batch` sequences under way."""
        others = batch - 1
        mixed = min(self._requests, self._decodes / others) / 2 if others else 0.0
        decoding = (self._decodes - mixed * others) / batch
        found: Steps = [
            ({"seq": 1, "seq_k": _rounded(keys, self._longest), "batch": batch}, decoding / _DECODE_GROUPS)
            for keys in self._contexts
        ]
        alone = self._requests - mixed
        found += [({"seq": seq, "seq_k": seq, "batch": 1}, alone / _PROMPT_GROUPS) for seq in self._first_chunks]
        found += self._later_chunks
        if mixed:  # The keys of a mixed problem's decodes fall evenly from `seq_k`, so their mean is half of it.
            beside = {"seq_k": _rounded(2 * np.mean(self._contexts), self._longest), "batch": batch, "decodes": others}
            found += [({"seq": seq, **beside}, mixed / _PROMPT_GROUPS) for seq in self._first_chunks]
        total = sum(count for _, count in found)
        return [(sizes, count / total) for sizes, count in found]
