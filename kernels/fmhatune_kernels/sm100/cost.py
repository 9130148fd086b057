"""The cost of a Blackwell plan, as the estimate needs it."""

from fmhatune_kernels.cost import Chip, KernelCost, Work
from fmhatune_kernels.sm100.plan import ELEMENT_BYTES, ROWS, Plan

# A B200, by the FlashAttention-4 paper's figures.
CHIP = Chip(sms=148, mhz=1850, mma_flops=8192, dram_bytes_per_second=7e12)
_BOOKKEEPING = 80  # instructions of a thread in a step: waits, fences, counters
_POLYNOMIAL = 4.5  # instructions in place of one exponential


def _work_per_step(plan: Plan) -> Work:
    config = plan.config
    scores = config.tile_m * config.tile_n
    by_polynomial = config.tile_m * 2 * plan.poly_pairs
    # The maximum, the scaling, the sum, the rounding and the rescaling of O each take two values at a time.
    rescaling = plan.padded_hd_v / 2 * (not plan.lazy)
    passes = 1.5 if plan.speculative else 2
    arithmetic = passes * scores + _POLYNOMIAL * by_polynomial + config.tile_m * (_BOOKKEEPING + rescaling)
    kv_bytes = config.tile_n * (plan.padded_hd + plan.padded_hd_v) * ELEMENT_BYTES / plan.ctas
    # TMA writes K and V once, and each Q stage's GEMMs read them. P in shared memory is written and then read.
    q_and_p_bytes = ROWS * ELEMENT_BYTES * (plan.padded_hd + 2 * config.tile_n * (not plan.p_in_tmem))
    work = Work(
        mma_flops=2 * scores * (plan.padded_hd + plan.padded_hd_v),
        exp=scores - by_polynomial,
        arithmetic=arithmetic,
        shared_bytes=kv_bytes + plan.q_stages * (kv_bytes + q_and_p_bytes),
        global_bytes=kv_bytes,
    )
    return work.capped(scores * plan.spec.softcap)


def kernel_cost(plan: Plan) -> KernelCost:
    config = plan.config
    q_stages_each = plan.q_stages // plan.softmax_warpgroups
    softmax_rescales = not plan.has_correction and not plan.lazy
    reads_s_twice = plan.held_columns < config.tile_n
    return KernelCost(
        chip=CHIP,
        work=_work_per_step(plan),
        rows=config.tile_m,
        keys=config.tile_n,
        ctas=plan.ctas,
        blocks_per_sm=plan.ctas_per_sm,
        streams=plan.softmax_warpgroups,
        exposed=0.0 if plan.qk_runs_ahead or q_stages_each > 1 else 1.0,
        handshakes=q_stages_each * (2 + softmax_rescales + (not plan.p_in_tmem) + reads_s_twice),
        staggered=True,
        stages=config.kv_stages,
        persistent=plan.persistent or plan.dynamic,
        balanced=config.schedule != "grid",
    )
