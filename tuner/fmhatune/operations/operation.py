"""What the tuner needs to know of an operation. Importing this does not import torch."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from fmhatune_kernels.problem import Problem, Spec

if TYPE_CHECKING:
    import torch

    from fmhatune.launch.call import Call
    from fmhatune.records import Verdict


@dataclass(frozen=True)
class Case:
    """A problem for the gate, with the way to make its inputs.

    A small `sm_count` makes a persistent CTA take several tiles; by default it is the device's. `strided` tensors have
    gaps in every dimension. `extreme` inputs give scores far from 0. `packing` gives a packed batch other lengths of
    queries and keys than its problem's.

    In a cache, `packing` also gives each sequence of a dense batch its own number of keys. The last `appended` of a
    sequence's keys come with the call, or in a packed batch as many as it has queries. A `dense` cache has no page
    table. In a `stray` one, some lengths and page numbers point outside the tensors. Unused slots hold NaN, or
    zeros in a `zeroed` cache: FlashAttention-4 reads whole pages, and needs that.

    A `blank` case is for the timing model. Its lengths and page tables are real, but its large inputs are zeros that
    take no memory, so a problem of any size fits.
    """

    name: str
    problem: Problem
    sm_count: int | None = None
    strided: bool = False
    extreme: bool = False
    scale: float | None = None
    packing: tuple[tuple[int, int], ...] = ()
    appended: int = 0
    dense: bool = False
    stray: bool = False
    zeroed: bool = False
    blank: bool = False

    @property
    def starts(self) -> list[list[int]]:
        """Where a packed batch's sequences start: among the queries, and among the keys. Empty if it is not packed."""
        sides = zip(*(self.packing or self.problem.lengths), strict=True) if self.problem.varlen else ()
        return [list(itertools.accumulate(lengths, initial=0)) for lengths in sides]


class Checks(Protocol):
    """How the gate tests an operation's kernels."""

    def hard_cases(self, spec: Spec) -> list[Case]:
        """Cases that are small enough for the emulator, and between them reach every path of a kernel."""

    def make_call(self, case: Case, device: "torch.device") -> dict[str, Any]:
        """The case's inputs and scalars, by their names in the signature."""

    def right_answer(self, case: Case, call: "Call") -> Any:
        """What `compare` holds the outputs to."""

    def compare(self, outputs: Mapping[str, "torch.Tensor"], right_answer: Any) -> "Verdict":
        """Whether the outputs are within the tolerance. Those that the kernel was not asked for are left out.

        The inputs that it was to update in place are among them.
        """


@dataclass(frozen=True)
class Operation:
    """`flops` and `bytes` are of one call, and the bytes are the least that it moves through device memory.

    `checks` imports torch, so only workers call it. A spec's kernels promise the `same_bits` on every run, unless that
    says otherwise.
    """

    name: str
    flops: Callable[[Problem], int]
    bytes: Callable[[Problem], int]
    checks: Callable[[], Checks]
    same_bits: Callable[[Spec], bool] = lambda spec: True
