"""A model of a kernel's speed. It ranks variants where there is no GPU, and orders the trials where there is one."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fmhatune.estimate.dealt_work import load_of, long_steps, longest_short_item
from fmhatune.estimate.work_distribution import Counts, work_distribution
from fmhatune.operations import bytes_of, flops_of
from fmhatune_kernels.cost import KernelCost, Work
from fmhatune_kernels.family import Config, Family
from fmhatune_kernels.problem import Problem

_HARMFUL_SPILL = 32  # bytes


class Constants(NamedTuple):
    """The estimate's constants, in clocks. benchmarks/estimate.py fits them on Hopper, and they serve every
    architecture.
    """

    sharpness: float = 3.31  # of the soft maximum over the units: they get in each other's way before one is full
    issue: float = 2.94  # clocks of a warp for each arithmetic instruction
    crowding: float = 2.69  # what the SM's arithmetic costs, over its bare issue slots
    handshake: float = 60.5
    l2_bytes: float = 74.1  # that an SM gets in a clock
    unstaggered: float = 0.049
    shallow: float = 0.0133  # what two stages cost against many
    spill: float = 0.31  # A few spilled words cost next to nothing, and more can serialise the products.
    edge: float = 0.34  # what a tile's first step and its masked ones cost on top, in steps
    tile: float = 363.0  # a change of work tile
    cta: float = 5250.0  # the start and the end of a CTA
    scale: float = 0.8
    store_bytes: float = 19.6  # that threads write to device memory in a clock
    latency: float = 1100.0  # of a KV tile, which the steps that it is asked for ahead must cover
    favour: float = 1.4  # how much faster a persistent CTA runs than the one that came to its SM after it
    skipped_row: float = 20.0  # what TMA saves on a row of O that lies past the sequence's end
    turnaround: float = 5800.0  # of a Q stage, from a work tile's O leaving it to another's Q arriving


def _step(kernel: KernelCost, ctas: int, spill_bytes: int, k: Constants) -> float:
    """The clocks in which so many CTAs on one SM each get through one KV tile."""
    chip, work = kernel.chip, kernel.work
    products, exps = work.mma_flops / chip.mma_flops, work.exp / chip.exps
    issue = (work.arithmetic + work.exp) / chip.lanes
    units = (products, exps, k.crowding * issue, work.shared_bytes / chip.shared_bytes, work.global_bytes / k.l2_bytes)
    softmax = math.hypot(exps, k.issue * issue)
    chain = (kernel.exposed * products + softmax) / kernel.streams + k.handshake * kernel.handshakes
    waits = k.latency / (kernel.stages - 1 or 0.1)
    clocks = _soft_maximum(k.sharpness, chain, waits, *(unit * ctas for unit in units))
    clashes = 0 if kernel.staggered else (kernel.streams - 1) * exps / products
    losses = k.unstaggered * clashes + k.shallow / (kernel.stages - 1 or 0.1)
    return clocks * (1 + losses + k.spill * math.log1p((spill_bytes / _HARMFUL_SPILL) ** 2))


def _all_steps(kernel: KernelCost, steps: Counts, spill_bytes: int, k: Constants) -> Counts:
    """Each SM's clocks for its CTAs' `steps`. They do not share it evenly, and as each ends the rest speed up."""
    pace = (1 / k.favour if kernel.persistent else 1.0) ** np.arange(len(steps))[:, None]
    clocks, done = np.zeros((2, steps.shape[1]))
    for ended, end in enumerate(np.sort(steps / pace, axis=0)):
        running, so_far = len(steps) - ended, np.minimum(steps, end * pace).sum(axis=0)
        clocks += (so_far - done) / running * _step(kernel, running, spill_bytes, k)
        done = so_far
    return clocks


def _soft_maximum(sharpness: float, *values: float) -> float:
    return float(sum(value**sharpness for value in values) ** (1 / sharpness))


def _with_one_stream(kernel: KernelCost) -> KernelCost:
    """The kernel on a short sequence, where only one warpgroup has rows. K and V still arrive whole."""
    *own, global_bytes = kernel.work
    work = Work._make([*(amount / kernel.streams for amount in own), global_bytes])
    return kernel._replace(work=work, streams=1, handshakes=kernel.handshakes // kernel.streams)


def _dealt_clocks(problem: Problem, kernel: KernelCost, spill_bytes: int, k: Constants) -> float:
    """The clocks of a kernel whose planner deals the work by the lengths. Each of its launches has a start."""
    dealing, ctas = kernel.dealing, kernel.chip.sms
    load = load_of(problem, kernel.rows, kernel.keys, packed_heads=True)
    short_step = _step(_with_one_stream(kernel), 1, spill_bytes, k)
    clocks = long_steps(load, dealing, ctas) * _step(kernel, 1, spill_bytes, k)
    clocks += (load.all_steps - load.long_steps) / ctas * short_step
    return float(
        max(clocks, longest_short_item(problem, load, dealing, ctas) * short_step) + (2 + dealing.combines) * k.cta
    )


def _mixed_clocks(problem: Problem, kernel: KernelCost, spill_bytes: int, k: Constants) -> float:
    """The clocks of a mixed batch in a fixed order. A decode takes whole steps for each head, and one may come last."""
    load = load_of(problem, kernel.rows, kernel.keys, packed_heads=False)
    tiles = load.long_tiles + (problem.decodes or 0) * problem.heads
    steps = load.all_steps / (kernel.chip.sms * kernel.blocks_per_sm) + problem.seq_k / kernel.keys / 2
    per_tile = k.tile if kernel.persistent else k.cta
    return float(
        steps * _step(kernel, kernel.blocks_per_sm, spill_bytes, k) + tiles / kernel.chip.sms * per_tile + k.cta
    )


def _ordered_clocks(problem: Problem, kernel: KernelCost, spill_bytes: int, k: Constants) -> float:
    """The clocks of the SM that ends last, in the forward kernels' order of work tiles."""
    span, sms = kernel.rows * kernel.ctas, kernel.chip.sms // kernel.ctas
    least = round(k.turnaround / _step(kernel, kernel.blocks_per_sm, 0, k)) * kernel.q_waits_for_o
    counts = work_distribution(
        problem, span, kernel.keys, sms, kernel.blocks_per_sm, kernel.balanced, least, kernel.sitting_out_rows
    )
    per_tile = (k.tile if kernel.persistent else k.cta) + kernel.stored_bytes / k.store_bytes
    clocks = counts[..., 2].max(axis=0) * per_tile + k.cta * kernel.persistent
    clocks += _all_steps(kernel, counts[..., 0] + k.edge * counts[..., 1], spill_bytes, k)
    if not kernel.stored_bytes:  # Nothing hides the store of a CTA's only work tile.
        clocks -= (counts[..., 3] * (counts[..., 2] == 1)).max(axis=0) * k.skipped_row
    return float(clocks.max())


def seconds(problem: Problem, kernel: KernelCost, spill_bytes: int = 0, k: Constants = Constants()) -> float:  # noqa: B008
    clocks_of = _dealt_clocks if kernel.dealing else _mixed_clocks if problem.decodes else _ordered_clocks
    arithmetic = clocks_of(problem, kernel, spill_bytes, k) / kernel.chip.mhz / 1e6
    memory = bytes_of(problem) / kernel.chip.dram_bytes_per_second
    if kernel.dealing or problem.decodes:  # `scale` was fitted where memory is far from the limit.
        return _soft_maximum(k.sharpness, k.scale * arithmetic, memory)
    return k.scale * _soft_maximum(k.sharpness, arithmetic, memory)


def estimated_tflops(family: Family, problem: Problem, config: Config, spill_bytes: int = 0) -> float | None:
    """A config's estimated speed, or None if its family gives no cost."""
    if (kernel := family.cost_of(problem.spec, config)) is None:
        return None
    return flops_of(problem) / seconds(problem, kernel, spill_bytes) / 1e12


def prior_for(family: Family | None, problem: Problem) -> Callable[[Config], float]:
    """The logarithm of a config's estimated microseconds, from its plan alone. 0 where there is no estimate."""
    by_cost = cache(lambda kernel: math.log(seconds(problem, kernel, kernel.likely_spill_bytes) * 1e6))

    def prior(config: Config) -> float:
        kernel = family and family.cost_of(problem.spec, config)
        return by_cost(kernel) if kernel else 0.0

    return prior
