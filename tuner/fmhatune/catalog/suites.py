"""Named sets of problems."""

from fmhatune_kernels.problem import Problem

SUITES = {
    # 16,384 tokens and a model width of 2,048, as in the FlashAttention papers.
    "grid": [
        Problem.of(hd, seq, causal=causal)
        for hd in (64, 128, 256)
        for causal in (False, True)
        for seq in (1024, 4096, 16384)
    ],
    # The prefill of a model like Llama 3 8B.
    "llama": [Problem.of(128, seq, batch=1, heads=32, kv_heads=8, causal=True) for seq in (2048, 8192, 32768)],
}
