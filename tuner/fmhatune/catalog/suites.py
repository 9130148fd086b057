"""Named sets of problems."""

from typing import Any

from fmhatune_kernels.problem import Problem


def _served(batch: int, seq_k: int, seq: int = 1, hd: int = 128, **others: Any) -> Problem:
    """A step of a server. The heads are those of Llama 3 8B unless they are given."""
    return Problem.of(hd, seq, seq_k, batch, causal=True, **{"heads": 32, "kv_heads": 8} | others)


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
    # The backward passes of the grid up to 4k, and of Llama 3 8B at 8k.
    "training": [
        *(
            Problem.of(hd, seq, causal=causal, backward=True)
            for hd in (64, 128, 256)
            for causal in (False, True)
            for seq in (1024, 4096)
        ),
        Problem.of(128, 8192, batch=1, heads=32, kv_heads=8, causal=True, backward=True),
    ],
    "serving": [
        # One token for each sequence: from one short sequence to many, and with other heads.
        *(_served(*sizes) for sizes in ((1, 4096), (1, 65536), (8, 8192), (64, 1024), (64, 8192), (256, 2048))),
        _served(32, 16384, heads=8, kv_heads=1),
        _served(32, 8192, hd=64, heads=64),
        *(_served(batch, 8192, page_size=page_size) for batch in (8, 64) for page_size in (16, 128)),
        _served(64, 8192, seq=8),  # speculative decoding
        _served(64, 8192, kv_dtype="fp8"),
        *(_served(64, 8192, seq=2048, decodes=62, page_size=page_size) for page_size in (None, 16)),
        _served(1, 32768, seq=128, page_size=16),  # a short chunk of a long prompt
        _served(1, 4096, seq=4096, page_size=16),
    ],
}
