"""The host's microseconds for one call of attention, beside SDPA's. It needs a GPU.

python benchmarks/call_cost.py [TABLE.json]     a table for causal bf16 attention at hd 128
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fmhatune

CALLS, ROUNDS = 200, 50  # Few enough calls that the launch queue never fills.


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


if __name__ == "__main__":
    attend = fmhatune.load(sys.argv[1]) if sys.argv[1:] else fmhatune.attention
    q, k, v = torch.randn(3, 1, 128, 8, 128, device="cuda", dtype=torch.bfloat16)
    by_head = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    print(f"on the host of an {torch.cuda.get_device_name()}")
    print(f"fmhatune: {microseconds(lambda: attend(q, k, v, causal=True)):.1f} us (target: 20)")
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            cost = microseconds(lambda: scaled_dot_product_attention(*by_head, is_causal=True))
        print(f"SDPA, {backend.name.lower()}: {cost:.1f} us")
