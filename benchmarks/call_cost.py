"""The host's microseconds for one call of attention, beside SDPA's. It needs a GPU.

python benchmarks/call_cost.py [TABLE.json]     a table for causal bf16 attention at hd 128
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, restore_flash_attention_impl, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fmhatune

CALLS = 200  # Few enough that the launch queue never fills.
ROUNDS = 500  # A shared host has slow spells, so the contenders take turns for several seconds.


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


if __name__ == "__main__":
    attend = fmhatune.load(sys.argv[1]) if sys.argv[1:] else fmhatune.attention
    q, k, v = torch.randn(3, 1, 128, 8, 128, device="cuda", dtype=torch.bfloat16)
    by_head = [tensor.transpose(1, 2) for tensor in (q, k, v)]

    def sdpa(backend: SDPBackend) -> float:
        with sdpa_kernel(backend):
            return microseconds(lambda: scaled_dot_product_attention(*by_head, is_causal=True))

    def activated() -> float:
        activate_flash_attention_impl("fmhatune")
        cost = microseconds(lambda: scaled_dot_product_attention(*by_head, is_causal=True))
        restore_flash_attention_impl()
        return cost

    calls = fmhatune.register_torch(*sys.argv[1:])
    contenders: dict[str, Callable[[], float]] = {
        "fmhatune (target: 20)": partial(microseconds, lambda: attend(q, k, v, causal=True)),
        "SDPA, cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "SDPA, flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
        "SDPA, with fmhatune activated": activated,
    }
    rounds = [{name: turn() for name, turn in contenders.items()} for _ in range(ROUNDS)]
    print(f"on the host of an {torch.cuda.get_device_name()}: the median round, and the 10th to 90th percentile")
    for name in contenders:
        deciles = statistics.quantiles((each[name] for each in rounds), n=10)
        print(f"{name}: {deciles[4]:.1f} us ({deciles[0]:.1f} to {deciles[-1]:.1f})")
    print(calls)
