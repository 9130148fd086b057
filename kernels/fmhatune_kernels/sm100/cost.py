"""What the estimate needs to know of a Blackwell plan."""

from fmhatune_kernels.anatomy import Anatomy, Chip, Work
from fmhatune_kernels.sm100.plan import ELEMENT_BYTES, ROWS, Plan

# A B200, by the FlashAttention-4 paper's figures.
_CHIP = Chip(sms=148, mhz=1850, mma_flops=8192, dram_bytes_per_second=7e12)
_BOOKKEEPING = 80  # instructions of a thread in a step: waits, fences, counters
_POLYNOMIAL = 5.5  # instructions in place of one exponential


def _work(plan: Plan) -> Work:
    config, hd = plan.config, plan.width
    scores, by_polynomial = config.tile_m * config.tile_n, config.tile_m * 2 * plan.poly_pairs
    # The maximum, the scaling, the sum and the rounding each take two scores at a time.
    arithmetic = 2 * scores + _POLYNOMIAL * by_polynomial + config.tile_m * (_BOOKKEEPING + hd / 2 * (not plan.lazy))
    keys_and_values = 2 * config.tile_n * hd * ELEMENT_BYTES / plan.ctas
    operands = ROWS * ELEMENT_BYTES * (hd + 2 * config.tile_n * (not plan.p_in_tmem))
    shared = keys_and_values + plan.tiles * (keys_and_values + operands)
    return Work(4 * scores * hd, scores - by_polynomial, arithmetic, shared, keys_and_values).capped(
        scores * plan.spec.softcap
    )


def anatomy(plan: Plan) -> Anatomy:
    config, turns = plan.config, plan.tiles // plan.softmax_warpgroups
    corrects_itself = not plan.has_correction and not plan.lazy
    return Anatomy(
        chip=_CHIP,
        work=_work(plan),
        rows=config.tile_m,
        keys=config.tile_n,
        ctas=plan.ctas,
        blocks_per_sm=plan.blocks_per_sm,
        streams=plan.softmax_warpgroups,
        exposed=0.0 if plan.scores_run_ahead or turns > 1 else 1.0,
        handshakes=turns * (2 + corrects_itself + (not plan.p_in_tmem) + (plan.held_columns < config.tile_n)),
        staggered=True,
        stages=config.kv_stages,
        persistent=plan.persistent,
        balanced=config.schedule != "grid",
    )
