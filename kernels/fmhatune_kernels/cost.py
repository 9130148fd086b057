"""A kernel as the estimate sees it: the work of one step, and what runs beside what. No knob is named here.

A step is one KV tile's QK GEMM, softmax and PV GEMM. The names of the fields are those of the first release.
"""

from typing import Any, NamedTuple


class Chip(NamedTuple):
    """A GPU's peak rates. Those from `mma_flops` on are for one SM and one clock, apart from the DRAM's."""

    sms: int
    mhz: int
    mma_flops: int
    dram_bytes_per_second: float
    exps: int = 16
    lanes: int = 128
    shared_bytes: int = 128


class Work(NamedTuple):
    """What one CTA does in one step of the steady state. `exp` and `arithmetic` count each thread's instructions."""

    mma_flops: float
    exp: float
    arithmetic: float
    shared_bytes: float
    global_bytes: float

    def capped(self, scores: float) -> "Work":
        """The work with a soft cap on so many scores. Each tanh takes two special functions and some arithmetic."""
        return self._replace(exp=self.exp + 2 * scores, arithmetic=self.arithmetic + 9 * scores)


class KernelCost(NamedTuple):
    """All that the estimate knows of a plan."""

    chip: Chip
    work: Work
    rows: int  # queries of a CTA
    keys: int  # of a KV tile
    ctas: int  # CTAs that take a work tile together
    blocks_per_sm: int  # CTAs that share an SM
    streams: int  # warpgroups of a CTA that each run a softmax
    exposed: float  # the share of its own GEMMs for which such a warpgroup waits
    handshakes: int  # waits for another warp role that hold up its step
    staggered: bool  # whether something keeps those warpgroups from wanting the same unit at once
    stages: int  # of the K and V pipelines
    persistent: bool
    balanced: bool  # whether causal work tiles are distributed by their length
    stored_bytes: int = 0  # of a work tile's O that the threads write themselves, and not by TMA
    likely_spill_bytes: int = 0  # a guess, until it has been compiled
    q_waits_for_o: bool = False  # whether the next work tile's Q is loaded into the stage by which the last O leaves
    dealing: Any = None  # a `prefill.dealing.Dealing`, if heads are packed and work is dealt by the lengths
    sitting_out_rows: int = 0  # of each stream, if it sits out the steps in which it sees no key

    def on(self, sms: int | None) -> "KernelCost":
        """The kernel on a card with so many SMs. None stands for the usual card."""
        return self._replace(chip=self.chip._replace(sms=sms)) if sms else self
