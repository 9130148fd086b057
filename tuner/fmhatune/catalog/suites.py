"""Named sets of problems."""

from typing import Any

from fmhatune_kernels.problem import Problem


def _served(batch: int, seq_k: int, seq: int = 1, hd: int = 128, **others: Any) -> Problem:
    """A step of a server. The heads are those of Llama 3 8B unless they are given."""
    return Problem.of(hd, seq, seq_k, batch, causal=True, **{"heads": 32, "kv_heads": 8} | others)


def _layer(hd: int, seq: int, batch: int, heads: int, **others: Any) -> Problem:
    return Problem.of(hd, seq, batch=batch, heads=heads, **others)


# Heads, masks and lengths are the published models'. Batches are usual ones, and types those that they mostly run in.
MODELS = {
    "ViT-B/16": _layer(64, 197, 128, 12, dtype="fp16"),
    "CLIP ViT-L/14": _layer(64, 257, 64, 16, dtype="fp16"),
    "ViT-H/14": _layer(80, 257, 64, 16),
    "DINOv2 ViT-L/14": _layer(64, 1370, 16, 16),
    "SigLIP SO400M": _layer(72, 729, 32, 16),
    "Qwen2-VL's images": _layer(80, 4096, 6, 16, varlen=True),
    "Whisper large's encoder": _layer(64, 1500, 16, 20, dtype="fp16"),
    "wav2vec 2.0 base": _layer(64, 499, 32, 12, dtype="fp16"),
    "Stable Diffusion 1.5": _layer(40, 4096, 8, 8, dtype="fp16"),
    "Stable Diffusion 1.5, a level down": _layer(80, 1024, 8, 8, dtype="fp16"),
    "SDXL": _layer(64, 4096, 4, 10, dtype="fp16"),
    "PixArt": _layer(72, 4096, 2, 16, dtype="fp16"),
    "FLUX.1": _layer(128, 4608, 1, 24),
    "Wan 2.1 1.3B": _layer(128, 32760, 1, 12),
    "ModernBERT's local layers": _layer(64, 8192, 4, 12, window=(64, 64)),
    "Llama 3 8B, packed prompts": _layer(128, 2048, 16, 32, kv_heads=8, causal=True, varlen=True),
    "Qwen2.5 7B": _layer(128, 4096, 2, 28, kv_heads=4, causal=True),
    "Phi-3 mini": _layer(96, 2048, 4, 32, causal=True),
    "Mistral 7B": _layer(128, 16384, 1, 32, kv_heads=8, causal=True, window=(4095, 0)),
    "Gemma 2 9B": _layer(256, 8192, 1, 16, kv_heads=8, causal=True, window=(4095, 0), softcap=50.0),
    "gpt-oss's local layers": _layer(64, 8192, 1, 64, kv_heads=8, causal=True, window=(127, 0), sinks=True),
    "DeepSeek-V3, one of 8 ranks": _layer(192, 8192, 1, 16, causal=True, hd_v=128),
}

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
    # A layer each of models of vision, speech, diffusion and language.
    "models": list(MODELS.values()),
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
