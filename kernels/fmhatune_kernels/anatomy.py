"""A kernel as the estimate sees it: the work of one step, and what runs beside what. No knob is named here."""

from typing import NamedTuple


class Chip(NamedTuple):
    """Rates are for one SM and one clock."""

    sms: int
    mhz: int
    mma_flops: int
    dram_bytes_per_second: float
    exps: int = 16
    lanes: int = 128
    shared_bytes: int = 128


class Work(NamedTuple):
    """Of one thread block, for one block of keys in steady state. `exp` and `arithmetic` count each thread."""

    mma_flops: float
    exp: float
    arithmetic: float
    shared_bytes: float
    global_bytes: float

    def capped(self, scores: float) -> "Work":
        """With a soft cap, whose tanh takes two special functions and some arithmetic."""
        return self._replace(exp=self.exp + 2 * scores, arithmetic=self.arithmetic + 9 * scores)


class Anatomy(NamedTuple):
    chip: Chip
    work: Work
    rows: int  # of a thread block
    keys: int  # of a step
    ctas: int  # blocks that take a tile together
    blocks_per_sm: int
    streams: int  # warpgroups of a block that each run a softmax
    exposed: float  # the share of its own products that a stream sits out
    handshakes: int  # waits for another role that hold up a stream's step
    staggered: bool  # whether something keeps the streams from wanting the same unit at once
    stages: int
    persistent: bool
    balanced: bool  # whether causal tiles are dealt out by length
    stored_bytes: int = 0  # of a tile's O that the threads write themselves, and not by TMA
    likely_spill_bytes: int = 0  # a guess, for as long as it has not been compiled
    q_waits_for_o: bool = False  # whether the next tile's Q comes into the slot that the last tile's O leaves by
