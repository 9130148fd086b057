"""Our kernels behind other libraries' interfaces: flash-attn's functions, torch's SDPA, and torch's own operators."""
