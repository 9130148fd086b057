"""The host code of a call: it appends to the cache, plans, attends and combines.

Each launch may start while the one before it ends, and waits for that one before it reads anything.
"""

from collections.abc import Callable
from typing import Any

from cutlass import cute

from fmhatune_kernels.device.append import launch_append
from fmhatune_kernels.device.ptx import LANES, let_next_launch_start, wait_for_earlier_launches
from fmhatune_kernels.device.signature import Given, entry_point
from fmhatune_kernels.prefill import combine
from fmhatune_kernels.prefill.dealing import Dealing
from fmhatune_kernels.prefill.loads import KvSources
from fmhatune_kernels.prefill.params import Params
from fmhatune_kernels.prefill.planner import plan_work


def generate_launches(
    dealing: Dealing, padded_hds: tuple[int, int], threads: int, smem_bytes: int, run_cta: Callable[..., None]
) -> Any:
    """The `cute.jit` function of a variant, whose CTAs call `run_cta` with the `Params` and the `KvSources`.

    `run_cta` must call `wait_for_earlier_launches` before it reads global memory.
    """

    @cute.kernel
    def planner(params: Params) -> None:
        let_next_launch_start()
        wait_for_earlier_launches()
        plan_work(dealing, params)

    @cute.kernel
    def attention(params: Params, sources: KvSources) -> None:
        let_next_launch_start()
        run_cta(params, sources)

    @cute.kernel
    def combiner(params: Params) -> None:
        wait_for_earlier_launches()
        combine.combine_splits(params)

    def launch(given: Given, stream: Any) -> None:
        params = Params.of(dealing, given)
        if dealing.spec.cache:
            launch_append(dealing.spec, params.batch, given, stream, pdl=True)
        planner(params).launch(grid=(1, 1, 1), block=(LANES, 1, 1), stream=stream, use_pdl=True)
        attention(params, KvSources.of(dealing, given, padded_hds)).launch(
            grid=(params.ctas, 1, 1),
            block=(threads, 1, 1),
            smem=smem_bytes,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
        if dealing.combines:
            combiner(params).launch(
                grid=(params.ctas * combine.CTAS_PER_SM, 1, 1),
                block=(combine.WARPS * LANES, 1, 1),
                min_blocks_per_mp=combine.CTAS_PER_SM,
                stream=stream,
                use_pdl=True,
            )

    return entry_point(dealing.spec, launch, dealing.workspace)
