"""The cost of a Hopper plan, as the estimate needs it."""

from fmhatune_kernels.cost import Chip, KernelCost, Work
from fmhatune_kernels.sm90.plan import MMA_ROWS, WARPGROUP, Plan

# An H100 SXM, at about the clock that it holds under its power cap.
CHIP = Chip(sms=132, mhz=1600, mma_flops=4096, dram_bytes_per_second=3e12)
_BOOKKEEPING = 40  # instructions of a thread in a step: waits, descriptors, counters
_FULL_SPILL = 64  # bytes. Plans with no register to spare were seen to spill 32 to 128, and to take twice as long.


def _tma_slowdown(hd: int) -> int:
    """How many times longer TMA takes for a byte of such a head than for one in whole rows of the widest swizzle.

    Rows of a 64-byte swizzle are slower, most of all if they start within a sector. The factors are rough.
    """
    if -hd % 64 < 32:
        return 1
    return 6 if hd % 16 else 2


def _work_per_step(plan: Plan) -> Work:
    spec, config = plan.spec, plan.config
    scores = config.tile_m * config.tile_n
    # A score is scaled, summed and, with its neighbour, rounded. Only speculation spares it the maximum.
    arithmetic = scores * (2.5 if plan.speculative else 3.5) + plan.warpgroups * WARPGROUP * _BOOKKEEPING
    arithmetic += config.tile_m * plan.spec.head_size_v * (config.rescale == "always")
    kv_bytes = plan.k_bytes + plan.v_bytes
    # TMA writes K and V once, and WGMMA reads them once for each 64 rows. P is written and then read.
    kv_passes = 1 + config.tile_m // MMA_ROWS
    q_and_p_bytes = plan.q_bytes * (config.q_path == "smem") + 2 * plan.p_bytes
    work = Work(
        mma_flops=2 * scores * (plan.qk_depth + plan.spec.head_size_v),
        exp=scores,
        arithmetic=arithmetic,
        shared_bytes=kv_bytes * kv_passes + plan.warpgroups * q_and_p_bytes,
        global_bytes=(plan.k_bytes * _tma_slowdown(spec.hd) + plan.v_bytes * _tma_slowdown(spec.head_size_v))
        / config.ctas,
    )
    return work.capped(scores * plan.spec.softcap)


def kernel_cost(plan: Plan) -> KernelCost:
    config = plan.config
    return KernelCost(
        chip=CHIP,
        work=_work_per_step(plan),
        rows=config.tile_m,
        keys=config.tile_n,
        ctas=config.ctas,
        blocks_per_sm=plan.ctas_per_sm,
        streams=plan.warpgroups,
        exposed=0.85 if config.overlap else 1.0,
        # Consumers share each stage of K and V, so one also sits out the others' waits.
        handshakes=plan.warpgroups * (3 + (not config.overlap) + (config.p_path == "smem")),
        staggered=plan.pingpong or plan.warpgroups == 1,
        stages=config.kv_stages,
        persistent=plan.persistent,
        balanced=True,
        stored_bytes=plan.warpgroups * plan.o_bytes * (config.o_path == "rmem"),
        likely_spill_bytes=_FULL_SPILL * (plan.needed_registers == plan.consumer_registers),
        q_waits_for_o=plan.persistent and config.o_path == "smem",
        sitting_out_rows=plan.warpgroup_rows * plan.sits_out,
    )
